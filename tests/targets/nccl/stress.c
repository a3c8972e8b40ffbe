/* Built with the plugin under a sanitizer: `stress threads` or `stress fuzz`. The table is the one that
 * NCCL_TUNER_CONFIG_FILE names, and has a row for allreduce of 1 MiB on 16 ranks and 2 nodes. */
#include "tuner.c"

#include <assert.h>
#include <pthread.h>
#include <stdarg.h>

static void format_only(int level, unsigned long subsystems, const char *file, int line, const char *text, ...) {
  char message[1024];
  va_list values;
  va_start(values, text);
  vsnprintf(message, sizeof message, text, values);
  va_end(values);
}

/* The cell that the plugin picks, or -1. The costs are on the heap, so that an overrun shows. */
static int pick(void *context, int collective, size_t bytes, int algorithms) {
  float *costs = malloc(algorithms * 3 * sizeof *costs);
  int channels = 0, picked = -1, algorithm = -1, protocol = -1;
  for (int cell = 0; cell < algorithms * 3; cell++) costs[cell] = cell == 4 ? -1 : 50;
  assert(!ncclTunerPlugin_v6.get_coll_info(context, collective, bytes, 1, (float **)costs, algorithms, 3, 0,
                                           &channels));
  assert(!ncclTunerPlugin_v2.get_coll_info(context, collective, bytes, 0, 1, 1, &algorithm, &protocol, &channels));
  assert(costs[4] == -1 && channels >= 0 && algorithm < PAT && (algorithm < 0) == (protocol < 0));
  for (int cell = 0; cell < algorithms * 3; cell++)
    if (costs[cell] == 0) assert(picked == -1), picked = cell;
  free(costs);
  return picked;
}

static void *start(void) {
  void *context;
  assert(!ncclTunerPlugin_v6.init_tuner(&context, 0, 16, 2, format_only, NULL, NULL));
  return context;
}

static void *start_often(void *shared) {
  for (int round = 0; round < 125; round++) {
    void *own = start();
    int picked = pick(own, ALLREDUCE, 1 << 20, 7);
    assert(picked >= 0 && picked == pick(shared, ALLREDUCE, 1 << 20, 7));
    ncclTunerPlugin_v6.destroy_tuner(own);
  }
  return NULL;
}

static void on_threads(void) {
  pthread_t threads[8];
  void *shared = start();
  for (int at = 0; at < 8; at++) pthread_create(&threads[at], NULL, start_often, shared);
  for (int at = 0; at < 8; at++) pthread_join(threads[at], NULL);
  destroy(shared);
}

static size_t below(size_t bound) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 33) % bound;
}

/* Overwrites a byte, or replaces a stretch with a word that the parser knows. */
static size_t mutate(char *text, size_t length) {
  static const char *const words[] = {"", ",", "\n", "-1", "7", ",1,0", "#", "\r", " ", "pat", "# format ",
                                      "\n# end\n", "\xef\xbb\xbf", "18446744073709551615", "4294967296"};
  const char *word = words[below(sizeof words / sizeof *words)];
  size_t at = below(length + 1), cut = below(below(8) ? 3 : 400) % (length - at + 1);
  if (!below(4)) return text[at] = (char)below(256), length;
  memmove(text + at + strlen(word), text + at + cut, length - at - cut);
  memcpy(text + at, word, strlen(word));
  return length + strlen(word) - cut;
}

/* Prints how many tables were refused, and how many still decided a call. */
static void fuzz(const char *path) {
  char *sound = read_text(path), text[1 << 16];
  int refused = 0, used = 0;
  for (int round = 0; round < 3000; round++) {
    size_t length = strlen(strcpy(text, sound));
    for (size_t edits = 1 + below(3); edits; edits--) length = mutate(text, length);
    remove(path);
    FILE *file = fopen(path, "w");
    fwrite(text, 1, length, file);
    fclose(file);
    void *context = start();
    int picked = 0;
    for (int collective = 0; collective < 15; collective++)
      picked |= pick(context, collective, (size_t)1 << below(64), 6 + (int)below(2)) >= 0;
    assert(context || !picked);
    refused += !context, used += picked;
    destroy(context);
  }
  free(sound);
  printf("%d %d\n", refused, used);
}

int main(int count, char **arguments) {
  if (!strcmp(arguments[1], "threads")) on_threads();
  else fuzz(getenv("NCCL_TUNER_CONFIG_FILE"));
  return 0;
}
