#include <stddef.h>
#include <stdint.h>

int64_t triple_and_add_one(int32_t* words, size_t count) {
  int64_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    sum += words[i];
    words[i] = (int32_t)((uint32_t)words[i] * 3 + 1);
  }
  return sum;
}
