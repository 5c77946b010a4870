// Says which sources a library was built from; see library.py.
#include "runtime.h"

DETKIT_EXPORT const char* detkit_sources() { return DETKIT_SOURCES; }
