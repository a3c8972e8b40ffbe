// Follows a kernel's source. Runs each lane of each rank on a thread of its own, in calls of changing sizes.
#include <stdlib.h>

#include <thread>
#include <vector>

int main(int, char** words) {
  const u64 arena_bytes = atoll(words[1]), window_bytes = atoll(words[2]);
  const u32 lanes = atoi(words[3]);
  const bool in_place = atoi(words[4]);
  Arguments shared = {nullptr, nullptr, 0, window_bytes, 60000000000, nullptr, 0, -1, {}};
  for (char*& arena : shared.arenas) arena = (char*)calloc(arena_bytes, 1);
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < RANKS; ++rank) {
    ranks.emplace_back([=] {
      for (int call = 0; call < 40; ++call) {
        Arguments given = shared;
        given.rank = rank, given.share_bytes = 4 * (1 + call * 331 % 700);
        std::vector<char> input(RANKS * given.share_bytes), output(input.size());
        given.output = output.data(), given.input = in_place ? output.data() : input.data();
        std::vector<std::thread> own;
        for (u32 lane = 0; lane < lanes; ++lane) {
          own.emplace_back([&, lane] {
            if (collective(&given, lane, lanes)) abort();
          });
        }
        for (auto& each : own) each.join();
      }
    });
  }
  for (auto& each : ranks) each.join();
  for (char* arena : shared.arenas) free(arena);
}
