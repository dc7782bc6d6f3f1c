#include "export.h"

// A shared ASan runtime aborts if any library is loaded ahead of it, in case that library replaces
// malloc. The shim does not, so it turns the check off. ASAN_OPTIONS still applies on top.
SOFTUB_EXPORT const char* __asan_default_options(void) { return "verify_asan_link_order=0"; }
