#pragma once

// Finds the real function `name` in the loaded library whose file name starts with `library`.
// Returns NULL if there is none.
void* find_libnl_function(const char* library, const char* name);
