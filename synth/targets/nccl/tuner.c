/* A tuner plugin for NCCL 2.21 and later, and for RCCL: versions 2 to 6 of the interface.
 *
 * NCCL_TUNER_CONFIG_FILE names a table of rows, in the columns of NCCL's example plugin:
 *
 *   collective,min bytes,max bytes,algorithm,protocol,channels,nodes,ranks[,grouped calls[,registered]]
 *
 * The first row that matches a call, and whose choice NCCL offers, decides. Every other call is left to
 * NCCL, and so is every call if the table is missing or has one line that cannot be read.
 *
 * Each communicator owns its rows and only reads them, so threads share nothing. Every function returns
 * success, since an error would fail the collective. Numbers are parsed by hand: strtoll would tie the
 * library to the glibc that it was built with, and a node that cannot load it would choose differently.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, ANY = -1, LOG_WARN = 2, LOG_INFO = 3, LOG_TUNING = 0x40, MAX_TABLE_BYTES = 1 << 20 };
enum { BROADCAST, REDUCE, ALLGATHER, REDUCESCATTER, ALLREDUCE };
enum { TREE, RING, COLLNET_DIRECT, COLLNET_CHAIN, NVLS, NVLS_TREE, PAT };
enum { LL, LL128, SIMPLE };

static const char *const COLLECTIVES[] = {"broadcast", "reduce", "allgather", "reducescatter", "allreduce", 0};
static const char *const ALGORITHMS[] = {"tree", "ring", "collnet_direct", "collnet_chain",
                                         "nvls", "nvls_tree", "pat", 0};
static const char *const PROTOCOLS[] = {"ll", "ll128", "simple", 0};

/* A table that names its format must reach its last line. Format 1 named none, and ended in rows for all
 * communicators, which only the example plugin needs. */
static const char FORMAT[] = "# format ", OUR_FORMAT[] = "# format 2", LAST_LINE[] = "# end";
static const char FORMAT_1_CATCH_ALL[] = "# any other call. without these rows it would run on one channel.";

typedef void (*Logger)(int level, unsigned long subsystems, const char *file, int line, const char *text, ...);

typedef struct Row {
  struct Row *next;
  int collective, algorithm, protocol;
  uint64_t min_bytes, max_bytes;
  int64_t channels, nodes, ranks, grouped, registered;
} Row;

typedef struct {
  size_t ranks, nodes;
  Logger log;
  int restricted; /* by NCCL_ALGO or NCCL_PROTO */
  Row *rows;      /* those for this communicator's shape */
} Tuner;

#define LOG(log, level, ...) ((log) ? (log)(level, LOG_TUNING, "tuner.c", __LINE__, __VA_ARGS__) : (void)0)

/* Reading the table */

/* Cuts the text up to `separator` off `*rest`, which becomes NULL after the last piece. */
static char *piece(char **rest, char separator) {
  char *start = *rest, *end;
  if (!start) return NULL;
  end = strchr(start, separator);
  *rest = end ? end + 1 : NULL;
  if (!end) end = start + strlen(start);
  while (start < end && strchr(" \t\r", *start)) start++;
  while (start < end && strchr(" \t\r", end[-1])) end--;
  *end = '\0';
  return start;
}

static int parse_name(const char *text, const char *const *names, int *index) {
  for (*index = 0; text && names[*index]; ++*index)
    if (!strcmp(text, names[*index])) return 1;
  return 0;
}

static int parse_bytes(const char *text, uint64_t *value) {
  if (!text || !*text) return 0;
  for (*value = 0; *text; text++) {
    unsigned digit = (unsigned)(*text - '0');
    if (digit > 9 || *value > (UINT64_MAX - digit) / 10) return 0;
    *value = *value * 10 + digit;
  }
  return 1;
}

static int parse_count(const char *text, int64_t *value) {
  uint64_t count;
  if (text && !strcmp(text, "-1")) *value = ANY;
  else if (parse_bytes(text, &count) && count <= INT32_MAX) *value = (int64_t)count;
  else return 0;
  return 1;
}

static int parse_row(char *line, Row *row) {
  *row = (Row){.grouped = ANY, .registered = ANY};
  return parse_name(piece(&line, ','), COLLECTIVES, &row->collective) &&
         parse_bytes(piece(&line, ','), &row->min_bytes) && parse_bytes(piece(&line, ','), &row->max_bytes) &&
         parse_name(piece(&line, ','), ALGORITHMS, &row->algorithm) &&
         parse_name(piece(&line, ','), PROTOCOLS, &row->protocol) &&
         parse_count(piece(&line, ','), &row->channels) && parse_count(piece(&line, ','), &row->nodes) &&
         parse_count(piece(&line, ','), &row->ranks) &&
         (!line || parse_count(piece(&line, ','), &row->grouped)) &&
         (!line || parse_count(piece(&line, ','), &row->registered)) && !line;
}

static int fits(int64_t wanted, int64_t actual) { return wanted == ANY || wanted == actual; }

/* Keeps the rows for this communicator. Returns 0, or the number of the line at which the table fails. */
static int parse_table(char *text, Tuner *tuner) {
  Row row, **tail = &tuner->rows;
  int number = 0, unfinished = 0;
  if (!strncmp(text, "\xef\xbb\xbf", 3)) text += 3;
  for (char *at = text; *at; at++) {
    if (*at >= 'A' && *at <= 'Z') *at += 'a' - 'A';
    if (*at == '\r' && at[1] != '\n') *at = '\n';
  }
  for (char *line; (line = piece(&text, '\n')) && strcmp(line, FORMAT_1_CATCH_ALL);) {
    number++;
    if (!strcmp(line, OUR_FORMAT)) unfinished = 1;
    else if (!strcmp(line, LAST_LINE)) unfinished = 0;
    else if (!strncmp(line, FORMAT, strlen(FORMAT)) && strspn(line + strlen(FORMAT), "0123456789"))
      return number;
    if (!*line || *line == '#') continue;
    if (!parse_row(line, &row)) return number;
    if (!fits(row.nodes, (int64_t)tuner->nodes) || !fits(row.ranks, (int64_t)tuner->ranks)) continue;
    if (!(*tail = malloc(sizeof row))) return number;
    **tail = row;
    tail = &(*tail)->next;
  }
  return unfinished ? number : 0;
}

/* The file's text, to be freed; NULL if it is unreadable, too long or no text. */
static char *read_text(const char *path) {
  FILE *file = path ? fopen(path, "r") : NULL;
  char *text = file ? calloc(MAX_TABLE_BYTES + 1, 1) : NULL;
  if (text && (fread(text, 1, MAX_TABLE_BYTES, file) != strlen(text) || !feof(file))) {
    free(text);
    text = NULL;
  }
  if (file) fclose(file);
  return text;
}

static int destroy(void *context) {
  Tuner *tuner = context;
  for (Row *row = tuner ? tuner->rows : NULL, *next; row; row = next) {
    next = row->next;
    free(row);
  }
  free(tuner);
  return SUCCESS;
}

static int init_v2(size_t ranks, size_t nodes, Logger log, void **context) {
  const char *path = getenv("NCCL_TUNER_CONFIG_FILE");
  char *text = read_text(path);
  Tuner *tuner = text ? malloc(sizeof *tuner) : NULL;
  int bad_line = 0, count = 0;
  if (tuner) {
    *tuner = (Tuner){ranks, nodes, log, getenv("NCCL_ALGO") || getenv("NCCL_PROTO"), NULL};
    bad_line = parse_table(text, tuner);
    for (Row *row = tuner->rows; row; row = row->next) count++;
  }
  if (!tuner || bad_line) {
    LOG(log, LOG_WARN, "TUNER/synth: cannot read the table %s (at line %d), so NCCL chooses here. "
        "Ranks that can read it will choose differently and hang: write it again, for all nodes.",
        path ? path : "in NCCL_TUNER_CONFIG_FILE", bad_line ? bad_line : 1);
    destroy(tuner);
    tuner = NULL;
  } else {
    LOG(log, LOG_INFO, "TUNER/synth: Loaded %d tuning configurations from %s for %zu ranks on %zu nodes",
        count, path, ranks, nodes);
  }
  free(text);
  *context = tuner;
  return SUCCESS;
}

static int init_v5(void **context, uint64_t id, size_t ranks, size_t nodes, Logger log, void *domains,
                   void *constants) {
  (void)id, (void)domains, (void)constants;
  return init_v2(ranks, nodes, log, context);
}

/* Choosing */

static int matches(const Row *row, int collective, size_t bytes, int grouped, int registered) {
  return row->collective == collective && row->min_bytes <= bytes && bytes <= row->max_bytes &&
         fits(row->grouped, grouped) && fits(row->registered, registered);
}

static void announce(const Tuner *tuner, const Row *row, size_t bytes) {
  LOG(tuner->log, LOG_INFO, "TUNER/synth: Applied config for %s of %zu bytes: %s, %s",
      COLLECTIVES[row->collective], bytes, ALGORITHMS[row->algorithm], PROTOCOLS[row->protocol]);
}

/* Long rings lose precision in fp8, so above 8 ranks NCCL multiplies their cost by 1,024. No argument
 * tells the data type; rings that cost 32 times the best other choice are taken to be so marked. */
static int is_guarded(const Tuner *tuner, const Row *row, const float *costs, int algorithms, int protocols) {
  float least[2] = {-1, -1}; /* of the others, and of rings */
  if (row->algorithm != RING || tuner->ranks <= 8) return 0;
  for (int cell = 0; cell < algorithms * protocols; cell++) {
    float *so_far = &least[cell / protocols == RING];
    if (costs[cell] >= 0 && (*so_far < 0 || costs[cell] < *so_far)) *so_far = costs[cell];
  }
  return least[0] >= 0 && least[1] > 32 * least[0];
}

/* NCCL declares the costs as float**, but passes a flat table. The least wins; -1 is unavailable. */
static int choose_v4(void *context, int collective, size_t bytes, int grouped, float **table, int algorithms,
                     int protocols, int registered, int *channels) {
  const Tuner *tuner = context;
  float *costs = (float *)table;
  for (const Row *row = tuner ? tuner->rows : NULL; row; row = row->next) {
    int cell = row->algorithm * protocols + row->protocol;
    if (!matches(row, collective, bytes, grouped, registered)) continue;
    if (row->algorithm >= algorithms || row->protocol >= protocols || costs[cell] < 0) continue;
    if (is_guarded(tuner, row, costs, algorithms, protocols)) continue;
    costs[cell] = 0;
    if (row->channels > 0) *channels = (int)row->channels;
    announce(tuner, row, bytes);
    break;
  }
  return SUCCESS;
}

static int choose_v3(void *context, int collective, size_t bytes, int grouped, float **table, int algorithms,
                     int protocols, int *channels) {
  return choose_v4(context, collective, bytes, grouped, table, algorithms, protocols, 0, channels);
}

/* Version 2 shows no costs, and runs whatever it is told: so this works out what it can run. */
static int runs_under_v2(const Tuner *tuner, const Row *row, int has_nvls) {
  int in_switch = has_nvls && row->protocol == SIMPLE;
  if (tuner->restricted) return 0;
  if (row->algorithm == TREE) return row->collective == ALLREDUCE;
  if (row->algorithm == NVLS) return in_switch && tuner->nodes == 1 && row->collective >= ALLGATHER;
  if (row->algorithm == NVLS_TREE) return in_switch && tuner->nodes > 1 && row->collective == ALLREDUCE;
  return row->algorithm == RING;
}

static int choose_v2(void *context, int collective, size_t bytes, int has_collnet, int has_nvls, int grouped,
                     int *algorithm, int *protocol, int *channels) {
  const Tuner *tuner = context;
  (void)has_collnet, (void)channels; /* it would not cap them at the communicator's */
  for (const Row *row = tuner ? tuner->rows : NULL; row; row = row->next) {
    if (!matches(row, collective, bytes, grouped, 0) || !runs_under_v2(tuner, row, has_nvls)) continue;
    *algorithm = row->algorithm;
    *protocol = row->protocol;
    announce(tuner, row, bytes);
    break;
  }
  return SUCCESS;
}

/* NCCL takes the newest version that it knows. Version 6 ends in an optional getChunkSize. */

#define PLUGIN(version, init, choose)   \
  const struct {                        \
    const char *name;                   \
    __typeof__(init) *init_tuner;       \
    __typeof__(choose) *get_coll_info;  \
    __typeof__(destroy) *destroy_tuner; \
    void *get_chunk_size;               \
  } ncclTunerPlugin_##version = {"synth", init, choose, destroy, NULL}

PLUGIN(v2, init_v2, choose_v2);
PLUGIN(v3, init_v2, choose_v3);
PLUGIN(v4, init_v2, choose_v4);
PLUGIN(v5, init_v5, choose_v4);
PLUGIN(v6, init_v5, choose_v4);
