// Runs a command for each line, of a word and numbers, and prints errno and its results.

#include <errno.h>
#include <fcntl.h>
#include <libobmm.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef unsigned long number;

static unsigned char pattern(number index, number seed) {
  return (unsigned char)((index + seed) * 2654435761U >> 13);
}

// A ticket lock guards a plain counter. An atomic one lies on the next page.
static void contend(unsigned char* memory, number rounds, number players) {
  _Atomic number* words = (_Atomic number*)memory;
  _Atomic number* total = (_Atomic number*)(memory + getpagesize());
  ++words[0];
  while (words[0] < players) sched_yield();
  for (number i = 0; i < rounds; ++i) {
    const number ticket = words[1]++;
    while (words[2] != ticket) sched_yield();
    ++((number*)total)[1];
    words[2] = ticket + 1;
    ++*total;
  }
}

static void* keep_adding(void* word) {
  for (;;) ++*(_Atomic number*)word;
  return NULL;
}

static int run(const char* word, const number* in, number* out) {
  unsigned char* memory = (unsigned char*)in[0];
  struct obmm_mem_desc desc = {.deid = {1}};
  if (strcmp(word, "export") == 0) {
    const size_t lengths[OBMM_MAX_LOCAL_NUMA_NODES] = {in[0]};
    out[0] = obmm_export(lengths, OBMM_EXPORT_FLAG_ALLOW_MMAP, &desc);
    out[1] = desc.addr;
    out[2] = desc.length;
    memcpy(&out[3], desc.deid, sizeof desc.deid);
    return out[0] == OBMM_INVALID_MEMID;
  }
  if (strcmp(word, "import_") == 0) {
    desc.addr = in[0];
    desc.length = in[1];
    memcpy(desc.deid, &in[2], sizeof desc.deid);
    out[0] = obmm_import(&desc, OBMM_IMPORT_FLAG_ALLOW_MMAP, 0, NULL);
    return out[0] == OBMM_INVALID_MEMID;
  }
  if (strcmp(word, "open") == 0) {
    char path[64];
    snprintf(path, sizeof path, "/dev/obmm_shmdev%lu", in[0]);
    out[0] = open(path, (int)in[1]);
    return (long)out[0] < 0;
  }
  if (strcmp(word, "mmap") == 0) {
    out[0] = (number)mmap(NULL, in[1], (int)in[2], MAP_SHARED, (int)in[0], (off_t)in[3]);
    return (void*)out[0] == MAP_FAILED;
  }
  if (strcmp(word, "own") == 0) {
    return obmm_set_ownership((int)in[3], memory, memory + in[1], (int)in[2]);
  }
  if (strcmp(word, "unexport") == 0) return obmm_unexport(in[0], 0);
  if (strcmp(word, "unimport") == 0) return obmm_unimport(in[0], 0);
  if (strcmp(word, "munmap") == 0) return munmap(memory, in[1]);
  if (strcmp(word, "close") == 0) return close((int)in[0]);

  if (strcmp(word, "load") == 0) {
    out[0] = *memory;
  } else if (strcmp(word, "word") == 0) {
    out[0] = *(_Atomic number*)memory;
  } else if (strcmp(word, "contend") == 0) {
    contend(memory, in[1], in[2]);
  } else if (strcmp(word, "keep_adding") == 0) {
    pthread_t thread;
    pthread_create(&thread, NULL, keep_adding, memory);
  } else if (strcmp(word, "exit") == 0) {
    exit(0);
  } else if (strcmp(word, "exit_at_once") == 0) {
    _exit(0);
  } else if (strcmp(word, "store") == 0) {
    *memory = (unsigned char)in[1];
  } else if (strcmp(word, "fill") == 0) {
    for (number i = 0; i < in[1]; i += in[3]) memory[i] = pattern(i, in[2]);
  } else if (strcmp(word, "differences") == 0) {
    for (number i = 0; i < in[1]; i += in[3]) out[0] += memory[i] != pattern(i, in[2]);
  } else if (strcmp(word, "nonzero") == 0) {
    for (number i = 0; i < in[1]; ++i) out[0] += memory[i] != 0;
  } else if (strcmp(word, "fork") == 0) {
    // The child lasts until the test closes standard input.
    if (fork() == 0) _exit(getchar());
  } else {
    abort();
  }
  return 0;
}

int main(void) {
  char line[256];
  while (fgets(line, sizeof line, stdin) != NULL) {
    char word[16];
    number in[4] = {0};
    number out[5] = {0};
    sscanf(line, "%15s %lu %lu %lu %lu", word, &in[0], &in[1], &in[2], &in[3]);
    const int error = run(word, in, out) != 0 ? errno : 0;
    printf("%d %lu %lu %lu %lu %lu\n", error, out[0], out[1], out[2], out[3], out[4]);
    fflush(stdout);
  }
  return 0;
}
