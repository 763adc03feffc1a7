#include "threads.h"

bool out_of_memory = false;
