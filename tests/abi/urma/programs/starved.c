// Makes calls while malloc fails.
#include <errno.h>

#include "side.h"

void* __libc_malloc(size_t size);

static _Thread_local bool starved;

void* malloc(size_t size) { return starved ? NULL : __libc_malloc(size); }

int main(void) {
  urma_context_t* ctx = open_context("udma0", 0);
  starved = true;
  const urma_token_id_t* token = urma_alloc_token_id(ctx);
  const int error = errno;
  starved = false;
  CHECK(token == NULL);
  EQUAL(error, ENOMEM);
  CHECK(urma_alloc_token_id(ctx));
  puts("passed");
  return 0;
}
