// The operations of a one-sided program, for CUDA and for the host. It includes nothing on CUDA, for NVRTC.
//
// What precedes it defines RANKS, SPLIT (chunks in a share), CHANNELS (to each peer), SCRATCH_CHUNKS,
// PACKET_CHUNKS, HALVES and USES_SWITCH. What follows it defines run_rank. A build may define
// ELEMENT (float32 by default) and OPERATOR (SUM by default).
//
// A lane is a thread block, or a host thread. It runs the rank's whole program on one window of every chunk,
// and then on its next window. Each such run is a call in the verifier's sense. Lanes share no memory.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum Operator { SUM, AVG, MIN, MAX };
enum Format { INTEGER, FLOAT, HALF, BFLOAT };

template <class Stored_, class Summed_, Format FORMAT_> struct Type {
  using Stored = Stored_;
  using Summed = Summed_;
  static constexpr Format FORMAT = FORMAT_;
};
using int8 = Type<signed char, signed char, INTEGER>;
using uint8 = Type<u8, u8, INTEGER>;
using int32 = Type<int, int, INTEGER>;
using int64 = Type<i64, i64, INTEGER>;
using float16 = Type<u16, float, HALF>;
using bfloat16 = Type<u16, float, BFLOAT>;
using float32 = Type<float, float, FLOAT>;
using float64 = Type<double, double, FLOAT>;

#ifndef ELEMENT
#define ELEMENT float32
#endif
#ifndef OPERATOR
#define OPERATOR SUM
#endif
using Summed = ELEMENT::Summed;
constexpr Format FORMAT = ELEMENT::FORMAT;

struct Arguments {
  char* input;
  char* output;
  u64 share_bytes;   // of one rank's share or, if the collective has no shares, of the message
  u64 window_bytes;  // a multiple of LINE, and the same in all calls on these arenas
  u64 timeout_ns;
  char* multicast;  // all arenas at once; null: the switch's work is done rank by rank
  int rank;
  int file;             // on the host: each rank holds a lock on the byte of its number
  char* arenas[RANKS];  // each rank's shared memory, zeroed before the first call
};

// An arena has a line for its Failure, and then for each lane: a line with the number of its calls so far,
// a line for each channel, and the halves, each of scratch and then packets.
constexpr u32 LINE = 64;
constexpr u32 CONTROL_BYTES = LINE * (1 + RANKS * CHANNELS);
constexpr u32 HALF_WINDOWS = SCRATCH_CHUNKS + 2 * PACKET_CHUNKS;
constexpr u64 REFRESH = 1ull << 30;  // calls, after which all packets are written: flags recur after twice that
enum Failure : u64 { LATE = 1ull << 32, DEAD = 2ull << 32 };  // plus the rank that gave up, or that died

#ifdef __CUDACC__  // ----------------------------------------------------------------------------------------

#define INLINE __device__ __forceinline__
#define APART __device__ __noinline__
#define OPERATION __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNROLLED_ON_HOST ROLLED
constexpr u32 THREADS = 512, TEAM = 32, VECTOR = 16, GRAIN = 16, IN_FLIGHT = 4;

INLINE u32 thread() { return threadIdx.x; }

INLINE void meet() {
#if __CUDA_ARCH__ >= 900
  if (USES_SWITCH) asm volatile("fence.proxy.alias;" ::: "memory");  // multicast is a second mapping
#endif
  __syncthreads();
}

INLINE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

INLINE u64 acquire(const char* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

INLINE void release(char* at, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

INLINE u64 peek(const char* at) { return *(const volatile u64*)at; }
INLINE void poke(char* at, u64 value) { *(volatile u64*)at = value; }

INLINE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

INLINE void pause(u64) {}
INLINE bool is_dead(const Arguments&, int) { return false; }
INLINE void give_up(u64) { __trap(); }  // no later kernel may take the output for a result

struct alignas(16) Words {
  u32 of[4];
};

INLINE bool is_aligned(const char* at) { return (u64)at % VECTOR == 0; }
INLINE Words read(const char* at) { return *(const Words*)__builtin_assume_aligned(at, VECTOR); }
INLINE void write(char* at, Words words, bool = false) { *(Words*)__builtin_assume_aligned(at, VECTOR) = words; }

APART Words read_some(const char* at, int count) {
  Words words = {};
  UNROLLED for (int k = 0; k < VECTOR; ++k) if (k < count) words.of[k / 4] |= u32(u8(at[k])) << k % 4 * 8;
  return words;
}

APART void write_some(char* at, Words words, int count) {
  UNROLLED for (int k = 0; k < VECTOR; ++k) if (k < count) at[k] = words.of[k / 4] >> k % 4 * 8;
}

// Eight bytes arrive as one, so each word of data travels with a flag.
INLINE bool read_packets(const char* at, u32 flag, Words& words) {
  u64 cells[4];
  UNROLLED for (int k = 0; k < 4; k += 2) asm volatile(
      "ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(cells[k]), "=l"(cells[k + 1]) : "l"(at + 8 * k) : "memory");
  bool is_whole = true;
  UNROLLED for (int k = 0; k < 4; ++k) words.of[k] = cells[k], is_whole &= cells[k] >> 32 == flag;
  return is_whole;
}

INLINE void write_packets(char* at, u32 flag, Words words) {
  UNROLLED for (int k = 0; k < 4; k += 2) asm volatile(
      "st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at + 8 * k), "l"(u64(flag) << 32 | words.of[k]),
      "l"(u64(flag) << 32 | words.of[k + 1]) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define HAS_MULTIMEM
// The switch rounds its sum to the element's type, so the mean of halves could overflow there.
[[maybe_unused]] constexpr bool SWITCH_SUMS =
    FORMAT != INTEGER && sizeof(Summed) == 4 && (OPERATOR == SUM || (OPERATOR == AVG && FORMAT != HALF));

INLINE Words read_in_switch(const char* at) {
  Words words;
#define SUM_IN_SWITCH(type)                                                                 \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];"  \
               : "=r"(words.of[0]), "=r"(words.of[1]), "=r"(words.of[2]), "=r"(words.of[3]) \
               : "l"(at)                                                                    \
               : "memory")
  if constexpr (FORMAT == HALF) SUM_IN_SWITCH(".acc::f32.v4.f16x2");
  else if constexpr (FORMAT == BFLOAT) SUM_IN_SWITCH(".acc::f32.v4.bf16x2");
  else SUM_IN_SWITCH(".v4.f32");
  return words;
}

INLINE void write_in_switch(char* at, Words words) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words.of[0]),
               "r"(words.of[1]), "r"(words.of[2]), "r"(words.of[3]) : "memory");
}
#endif

constexpr int PARTS = VECTOR / sizeof(ELEMENT::Stored);
using Part = Summed;

INLINE void widen(Words words, Part* parts) {
  ELEMENT::Stored stored[PARTS];
  memcpy(stored, &words, VECTOR);
  UNROLLED for (int k = 0; k < PARTS; ++k) {
    float value;
    if constexpr (FORMAT == HALF) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(stored[k])));
    if constexpr (FORMAT == BFLOAT) value = __uint_as_float(u32(stored[k]) << 16);
    if constexpr (FORMAT >= HALF) parts[k] = value;
    else parts[k] = stored[k];
  }
}

INLINE Words narrow(const Part* parts) {
  ELEMENT::Stored stored[PARTS];
  UNROLLED for (int k = 0; k < PARTS; ++k) {
    u16 bits;
    if constexpr (FORMAT == HALF) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(float(parts[k])));
    if constexpr (FORMAT == BFLOAT) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(float(parts[k])));
    if constexpr (FORMAT >= HALF) stored[k] = bits;
    else stored[k] = parts[k];
  }
  Words words;
  memcpy(&words, stored, VECTOR);
  return words;
}

#else  // the host -------------------------------------------------------------------------------------------

#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#define INLINE inline __attribute__((always_inline))
#define APART [[maybe_unused]] static __attribute__((noinline))
#define OPERATION static __attribute__((noinline, flatten))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED
#define UNROLLED_ON_HOST UNROLLED
constexpr u32 THREADS = 1, TEAM = 1, GRAIN = LINE, IN_FLIGHT = 2;
#if defined(__AVX512BW__)
constexpr u32 VECTOR = 64;
#elif defined(__AVX2__)
constexpr u32 VECTOR = 32;
#else
constexpr u32 VECTOR = 16;
#endif

INLINE u32 thread() { return 0; }
INLINE void fence() {}
INLINE u64 acquire(const char* at) { return __atomic_load_n((const u64*)at, __ATOMIC_ACQUIRE); }
INLINE void release(char* at, u64 value) { __atomic_store_n((u64*)at, value, __ATOMIC_RELEASE); }
INLINE u64 peek(const char* at) { return acquire(at); }
INLINE void poke(char* at, u64 value) { release(at, value); }

INLINE u64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// The peer may need this very core. A sleep adds at most a sixteenth to the wait.
INLINE void pause(u64 waited_ns) {
  timespec nap = {0, long(waited_ns < 16000000 ? waited_ns / 16 : 1000000)};
  waited_ns < 1000000 ? sched_yield() : nanosleep(&nap, nullptr);
}

INLINE bool is_dead(const Arguments& given, int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return rank != given.rank && fcntl(given.file, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

INLINE void give_up(u64 failure) { throw failure; }

typedef u32 Words __attribute__((vector_size(VECTOR)));
typedef u32 Unaligned __attribute__((vector_size(VECTOR), aligned(1), may_alias));
typedef Summed Part __attribute__((vector_size(VECTOR)));
typedef float Floats __attribute__((vector_size(VECTOR)));
typedef int Ints __attribute__((vector_size(VECTOR)));

INLINE bool is_aligned(const char*) { return true; }

APART Words read_some(const char* at, int count) {
  Words words = {};
  if (count > 0) memcpy(&words, at, count);
  return words;
}

APART void write_some(char* at, Words words, int count) {
  if (count > 0) memcpy(at, &words, count);
}

INLINE Words read(const char* at) { return *(const Unaligned*)at; }

#ifdef __AVX2__
// An output that no cache could hold, unless it has just been read.
INLINE bool should_stream(const Arguments& given, const char* at) {
  return given.share_bytes * RANKS >= 16 << 20 && given.input != given.output && u64(at) % VECTOR == 0;
}

INLINE void write(char* at, Words words, bool is_streamed = false) {
  if (is_streamed) asm("vmovntdq %1, %0" : "=m"(*(Words*)at) : "x"(words));
  else *(Unaligned*)at = words;
}

INLINE void meet() { __builtin_ia32_sfence(); }
#else
INLINE bool should_stream(const Arguments&, const char*) { return false; }
INLINE void write(char* at, Words words, bool = false) { *(Unaligned*)at = words; }
INLINE void meet() {}
#endif

INLINE bool read_packets(const char* at, u32 flag, Words& words) {
  for (u32 k = 0; k < VECTOR / 4; ++k) {
    u64 cell = acquire(at + 8 * k);
    if (cell >> 32 != flag) return false;
    words[k] = cell;
  }
  return true;
}

INLINE void write_packets(char* at, u32 flag, Words words) {
  for (u32 k = 0; k < VECTOR / 4; ++k) release(at + 8 * k, u64(flag) << 32 | words[k]);
}

// Between fp32 and a 16-bit format in the low half of each word. Rounding is to the nearest, ties to even.
INLINE Floats to_floats(Words bits) {
  if (FORMAT == BFLOAT) return Floats(bits << 16);
  Ints size = Ints(bits & 0x7fff) << 13;
  Ints normal = size + (size >= 0x0f800000 ? 224 << 23 : 112 << 23);
  Ints tiny = Ints(Floats(size + (113 << 23)) - 0x1p-14f);
  return Floats(Words(size < 0x00800000 ? tiny : normal) | (bits & 0x8000) << 16);
}

INLINE Words from_floats(Floats values) {
  Words bits = Words(values);
  if (FORMAT == BFLOAT) return values != values ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Ints size = Ints(bits & 0x7fffffff);
  Ints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Ints tiny = Ints(Floats(size) + 0.5f) - (126 << 23);
  Ints huge = size > 0x7f800000 ? Ints{} + 0x7e00 : Ints{} + 0x7c00;
  return Words(size >= 143 << 23 ? huge : size < 113 << 23 ? tiny : normal) | (bits >> 16 & 0x8000);
}

constexpr int PARTS = sizeof(Summed) / sizeof(ELEMENT::Stored);

INLINE void widen(Words words, Part* parts) {
  UNROLLED for (int k = 0; k < PARTS; ++k) parts[k] = PARTS == 1 ? Part(words) : Part(to_floats(words >> 16 * k));
}

INLINE Words narrow(const Part* parts) {
  if (PARTS == 1) return Words(parts[0]);
  return from_floats(Floats(parts[0])) | from_floats(Floats(parts[PARTS - 1])) << 16;
}

#endif  // both ----------------------------------------------------------------------------------------------

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

struct Lane {
  const Arguments& given;
  u64 control;  // where it begins in an arena
  u64 call;     // how many it has ended
  u64 half;     // where this call's begins
  u64 chunk_bytes;
  u64 start;   // of the window in each chunk
  u32 length;  // of the window, in whole grains; the end of a share may cut it short
  u32 moved;   // as much, or more to refresh the packets
};

INLINE void check(const Arguments& given) {
  if (u64 failure = peek(given.arenas[given.rank])) give_up(failure);
}

INLINE void fail(const Arguments& given, u64 failure) {
  check(given);
  ROLLED for (int rank = 0; rank < RANKS; ++rank) poke(given.arenas[rank], failure);
  fence();
  give_up(failure);
}

// Called over and over in a long wait. It returns when that began, or fails the call on all ranks.
APART u64 be_patient(const Arguments& given, u64 control, u64 call, u64 since_ns) {
  u64 time_ns = now_ns();
  i64 waited_ns = since_ns ? time_ns - since_ns : 0;
  check(given);
  if (waited_ns > i64(given.timeout_ns)) fail(given, LATE + given.rank);
  ROLLED for (int rank = 0; rank < RANKS && waited_ns > 10000000; ++rank) {
    if (is_dead(given, rank) && peek(given.arenas[rank] + control) <= call) fail(given, DEAD + rank);
  }
  pause(waited_ns);
  return since_ns ? since_ns : time_ns;
}

template <class Condition> INLINE void await(const Lane& lane, Condition is_done) {
  u64 since_ns = 0;
  for (u32 spins = 0; !is_done(); ++spins) {
    if (spins >= 256) since_ns = be_patient(lane.given, lane.control, lane.call, since_ns);
  }
}

// A channel holds the number of the call and of its latest signal within it, so it needs no counter.
struct Channel {
  u16 peer, number, count;
};

INLINE char* line(const Lane& lane, int rank, int from, int number) {
  return lane.given.arenas[rank] + lane.control + LINE * (1 + from * CHANNELS + number);
}

template <int N> OPERATION void signal(const Lane& lane, const Channel (&channels)[N]) {
  ROLLED for (u32 k = thread(); k < N; k += THREADS) {
    Channel to = channels[k];
    release(line(lane, to.peer, lane.given.rank, to.number), (lane.call << 16) + to.count);
  }
}

template <int N> OPERATION void wait(const Lane& lane, const Channel (&channels)[N]) {
  ROLLED for (u32 k = thread(); k < N; k += THREADS) {
    Channel from = channels[k];
    const char* at = line(lane, lane.given.rank, from.peer, from.number);
    await(lane, [&] { return acquire(at) >= (lane.call << 16) + from.count; });
  }
}

// SWITCH is a chunk of scratch on all ranks: their sum if it is read, and a broadcast if it is written.
enum Buffer : u8 { INPUT, OUTPUT, SCRATCH, PACKETS, SWITCH };

struct alignas(8) Place {
  Buffer buffer;
  bool is_sum;  // it holds more than one rank's contribution
  u16 rank;
  u32 chunk;
};

struct Window {
  Place place;
  char* begin;
  u32 count;                 // of its bytes. The rest reads as zeros, and is not written.
  bool is_streamed = false;  // written past the cache
};

INLINE u64 offset_of(const Lane& lane, Place place) {
  u32 window = place.buffer == PACKETS ? SCRATCH_CHUNKS + 2 * place.chunk : place.chunk;
  return lane.half + window * lane.given.window_bytes;
}

INLINE Window window_at(const Lane& lane, Place place) {
  const Arguments& given = lane.given;
  if (place.buffer > OUTPUT) return {place, given.arenas[place.rank] + offset_of(lane, place), lane.moved};
  u64 start = least(place.chunk % SPLIT * lane.chunk_bytes + lane.start, given.share_bytes);
  char* share = (place.buffer == INPUT ? given.input : given.output) + place.chunk / SPLIT * given.share_bytes;
  return {place, share + start, u32(least<u64>(lane.length, given.share_bytes - start))};
}

// What a move must look out for. Without any of these, it is a loop over whole, aligned vectors.
enum Care { ENDS = 1, READS_PACKETS = 2, WRITES_PACKETS = 4, IN_SWITCH = 8 };

INLINE u32 flag(const Lane& lane) { return u32(lane.call) | 1u << 31; }

template <int CARE> INLINE Words get(const Lane& lane, Window window, u32 at) {
  if (CARE & READS_PACKETS && window.place.buffer == PACKETS) {
    Words words = {};
    await(lane, [&] { return read_packets(window.begin + 2 * at, flag(lane), words); });
    return words;
  }
  bool is_whole = !(CARE & ENDS) || (at + VECTOR <= window.count && is_aligned(window.begin));
  return is_whole ? read(window.begin + at) : read_some(window.begin + at, window.count - at);
}

template <int CARE> INLINE void put(const Lane& lane, Window window, u32 at, Words words) {
  if (CARE & WRITES_PACKETS && window.place.buffer == PACKETS) return write_packets(window.begin + 2 * at, flag(lane), words);
  if (CARE & IN_SWITCH && window.place.buffer == SWITCH) {
#ifdef HAS_MULTIMEM
    if (lane.given.multicast) return write_in_switch(lane.given.multicast + offset_of(lane, window.place) + at, words);
#endif
    ROLLED for (char* arena : lane.given.arenas) write(arena + offset_of(lane, window.place) + at, words);
    return;
  }
  bool is_whole = !(CARE & ENDS) || (at + VECTOR <= window.count && is_aligned(window.begin));
  is_whole ? write(window.begin + at, words, window.is_streamed) : write_some(window.begin + at, words, window.count - at);
}

// A template, so that no compiler warns of the comparison where the parts are integers.
template <class T>
INLINE auto is_nan(T value) { return value != value; }

// A mean of floats weighs each contribution as it enters its first sum, so that nothing overflows.
// A mean of integers divides the complete sum.
struct Sum {
  Part parts[PARTS];

  INLINE void add(Words words, bool is_sum, bool is_first) {
    Part terms[PARTS];
    widen(words, terms);
    Summed weight = is_sum ? 1 : 1.0 / RANKS;
    UNROLLED for (int k = 0; k < PARTS; ++k) {
      Part a = parts[k], b = terms[k];
      if (OPERATOR == AVG && FORMAT != INTEGER) b *= weight;
      if (is_first) parts[k] = b;
      else if (OPERATOR == MIN) parts[k] = ((b < a) | is_nan(b)) ? b : a;
      else if (OPERATOR == MAX) parts[k] = ((b > a) | is_nan(b)) ? b : a;
      else parts[k] = a + b;
    }
  }

  INLINE Words result(bool is_complete) {
    if (OPERATOR == AVG && FORMAT == INTEGER && is_complete) {
      UNROLLED for (int k = 0; k < PARTS; ++k) parts[k] /= Summed(RANKS);
    }
    return narrow(parts);
  }
};

INLINE Words sum_in_switch(const Lane& lane, Place place, u32 at) {
  Sum sum = {};
#ifdef HAS_MULTIMEM
  if (SWITCH_SUMS && lane.given.multicast) {
    sum.add(read_in_switch(lane.given.multicast + offset_of(lane, place) + at), place.is_sum, true);
    return sum.result(true);
  }
#endif
  ROLLED for (int rank = 0; rank < RANKS; ++rank) {
    sum.add(read(lane.given.arenas[rank] + offset_of(lane, place) + at), place.is_sum, rank == 0);
  }
  return sum.result(true);
}

// Moves VECTORS vectors, a team's width apart. `window(k)` gives the sources, and then the targets.
template <int SOURCES, int TARGETS, bool IS_COMPLETE, int CARE, int VECTORS, class Windows>
INLINE void move_vectors(const Lane& lane, Windows window, u32 at) {
  auto each = [&](auto action) {
    UNROLLED for (u32 v = 0; v < VECTORS; ++v) {
      if (!(CARE & ENDS) || at + v * TEAM * VECTOR < lane.moved) action(v, at + v * TEAM * VECTOR);
    }
  };
  Words words[VECTORS] = {};
  if constexpr (SOURCES == 1) {
    Window source = window(0);
    bool is_switch = CARE & IN_SWITCH && source.place.buffer == SWITCH;
    each([&](u32 v, u32 at) { words[v] = is_switch ? sum_in_switch(lane, source.place, at) : get<CARE>(lane, source, at); });
  } else {
    each([&](u32 v, u32 at) {
      constexpr int AT_ONCE = SOURCES < 8 ? SOURCES : 8;
      Sum sum = {};
      ROLLED for (int first = 0; first < SOURCES; first += AT_ONCE) {
        Words terms[AT_ONCE] = {};
        UNROLLED for (int k = 0; k < AT_ONCE; ++k) {
          if (first + k < SOURCES) terms[k] = get<CARE>(lane, window(first + k), at);
        }
        UNROLLED for (int k = 0; k < AT_ONCE; ++k) {
          if (first + k < SOURCES) sum.add(terms[k], window(first + k).place.is_sum, first + k == 0);
        }
      }
      words[v] = sum.result(IS_COMPLETE);
    });
  }
  UNROLLED_ON_HOST for (int k = SOURCES; k < SOURCES + TARGETS; ++k) {
    Window target = window(k);
    each([&](u32 v, u32 at) { put<CARE>(lane, target, at, words[v]); });
  }
}

// Each row is a move: its targets become the sum of its sources. The rows are in no order.
template <int SOURCES, int TARGETS, bool IS_COMPLETE, int CARE>
OPERATION void move(const Lane& shared, const Place (*places)[SOURCES + TARGETS], u32 rows) {
  const Lane lane = shared;  // no write can change this copy
  constexpr int VECTORS = CARE & READS_PACKETS || SOURCES > 2 ? 1 : IN_FLIGHT / SOURCES;
  constexpr u32 TILE = VECTORS * TEAM * VECTOR;
#ifdef __CUDACC__  // Warps take the rows in turn, so that all peers are served at once.
  ROLLED for (u32 turn = thread() / TEAM; turn / rows * TILE < lane.moved; turn += THREADS / TEAM) {
    auto window = [&](int k) { return window_at(lane, places[turn % rows][k]); };
    u32 at = turn / rows * TILE + thread() % TEAM * VECTOR;
    move_vectors<SOURCES, TARGETS, IS_COMPLETE, CARE | ENDS, VECTORS>(lane, window, at);
  }
#else
  for (u32 row = 0; row < rows; ++row) {
    Window windows[SOURCES + TARGETS];
    u32 whole = lane.moved, at = 0;
    bool is_streamed = false;
    UNROLLED for (int k = 0; k < SOURCES + TARGETS; ++k) {
      windows[k] = window_at(lane, places[row][k]);
      whole = least(whole, windows[k].count);
      is_streamed |= windows[k].is_streamed = k >= SOURCES && windows[k].place.buffer == OUTPUT &&
                                              should_stream(lane.given, windows[k].begin);
    }
    auto window = [&](int k) { return windows[k]; };
    if (SOURCES == 1 && !CARE && !is_streamed) {  // the library's copy need not fetch what it overwrites
      at = whole / VECTOR * VECTOR;
      for (int k = 1; k <= TARGETS; ++k) memmove(windows[k].begin, windows[0].begin, at);
    }
    for (; !(CARE & (READS_PACKETS | WRITES_PACKETS)) && at + TILE <= whole; at += TILE) {
      UNROLLED for (u32 k = 0; k < SOURCES * TILE; k += LINE) {  // the processor's prefetch stops at each page
        __builtin_prefetch(windows[k / TILE].begin + at + k % TILE + 4096, 0, 2);
      }
      move_vectors<SOURCES, TARGETS, IS_COMPLETE, CARE, VECTORS>(lane, window, at);
    }
    for (; at < lane.moved; at += VECTOR) move_vectors<SOURCES, TARGETS, IS_COMPLETE, CARE | ENDS, 1>(lane, window, at);
  }
#endif
}

static INLINE void run_rank(const Lane& lane);  // static, or the loader would share its tables among kernels

INLINE u64 cut(u64 bytes, u32 ways) { return (bytes + ways * GRAIN - 1) / (ways * GRAIN) * GRAIN; }

INLINE void run_lane(const Arguments& given, u32 number, u32 lanes) {
  Lane lane = {given, LINE + number * (CONTROL_BYTES + HALVES * HALF_WINDOWS * given.window_bytes), 0, 0, 0, 0, 0, 0};
  char* calls = given.arenas[given.rank] + lane.control;
  lane.call = peek(calls);
  check(given);
  lane.chunk_bytes = cut(given.share_bytes, SPLIT);
  const u64 window_bytes = least(cut(lane.chunk_bytes, lanes), given.window_bytes);
  for (lane.start = number * window_bytes; lane.start < lane.chunk_bytes;) {
    lane.length = least(window_bytes, lane.chunk_bytes - lane.start);
    lane.moved = PACKET_CHUNKS && lane.call % REFRESH < HALVES ? given.window_bytes : lane.length;
    lane.half = lane.control + CONTROL_BYTES + lane.call % HALVES * HALF_WINDOWS * given.window_bytes;
    run_rank(lane);
    lane.start += lanes * window_bytes;
    if (PACKET_CHUNKS && lane.start < lane.chunk_bytes) fence();  // as the end of a kernel would
    meet();
    if (++lane.call, thread() == 0) poke(calls, lane.call);
  }
}

#ifdef __CUDACC__
// Launch it with THREADS threads in each block, and on all ranks with equally many blocks, all resident.
extern "C" __global__ __launch_bounds__(THREADS, 1) void collective(const __grid_constant__ Arguments given) {
  run_lane(given, blockIdx.x, gridDim.x);
}
#else
// Returns 0, or a Failure.
extern "C" u64 collective(const Arguments* given, u32 lane, u32 lanes) {
  try {
    run_lane(*given, lane, lanes);
  } catch (u64 failure) {
    return failure;
  }
  return 0;
}
#endif
