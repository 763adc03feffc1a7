// What the parts of the simulated device share: its switches, its counters and the capture in progress.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "paddle/phi/backends/device_ext.h"

// Python reads and writes this through ctypes; `_State` in plugin.py is its twin.
struct State {
  long memory_limit;  // bytes
  long dry;           // products, replays and Triton's launches compute nothing, and every read gives zeros
  long tf32;          // fp32 products round their operands as tensor cores do
  long busy;          // work has been queued since the host last waited
  long kernels, replays, uploads, waits;
};
extern "C" {
State sim_state;
}

// Paddle's CPU kernels copy, allocate and call each other. Only what happens outside all of them is the host's doing.
inline thread_local int kernel_depth;
struct InKernel {
  InKernel() { ++kernel_depth; }
  ~InKernel() { --kernel_depth; }
};

// These are defined in graphs.h.
bool capturing();
void record(std::string description, std::function<void()> work);
void forbid_in_capture(const std::string& what);

inline std::string address(const void* p) {
  char text[20];
  return snprintf(text, sizeof text, "%p", p), text;
}

inline void host_waits(const std::string& why) {
  forbid_in_capture(why);
  sim_state.waits += sim_state.busy;
  sim_state.busy = 0;
}

// Work that a GPU would queue on its stream. Here it is done at once.
inline void launch(const std::string& description, std::function<void()> work) {
  sim_state.busy = 1;
  if (capturing()) record(description, std::move(work));
  else work();
}

template <class... A>
void does_nothing(C_Status (*&hook)(A...)) {
  hook = [](A...) { return C_SUCCESS; };
}
