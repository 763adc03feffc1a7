// Graphs, under Paddle's own CUDAGraph and its memory pool. A replay repeats each recorded kernel, copy and
// collective with the addresses and the scalars that it had in the capture, and runs no Python of the product's.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "memory.h"

struct Graph {
  std::vector<std::function<void()>> nodes;
  std::vector<std::weak_ptr<phi::Allocation>> outside;  // what the nodes use of memory that is not the pool's
};

struct Capture {
  Graph* graph = nullptr;
  std::thread::id thread;
  std::map<char*, std::vector<char>> before;  // all of the device's memory
  std::string trace, fault;                   // of the last capture: a line for each node; what CUDA would refuse
};
inline Capture capture;

inline bool capturing() { return capture.graph && capture.thread == std::this_thread::get_id(); }

inline void record(std::string description, std::function<void()> work) {
  capture.trace += description + "\n";
  capture.graph->nodes.push_back(std::move(work));
}

inline void forbid_in_capture(const std::string& what) {
  if (capturing() && capture.fault.empty()) capture.fault = what;
}

// Paddle's kernels allocate their results as they run, so they do run during a capture, and its end undoes them.
inline void begin_capture() {
  capture = {new Graph, std::this_thread::get_id()};
  for (auto [chunk, size] : memory.chunks) capture.before[chunk].assign(chunk, chunk + size);
}

inline Graph* end_capture() {
  for (auto [chunk, size] : memory.chunks) {
    auto found = capture.before.find(chunk);
    if (found == capture.before.end()) memset(chunk, 0xff, size);  // NaN
    else memcpy(chunk, found->second.data(), size);
  }
  capture.before.clear();
  return std::exchange(capture.graph, nullptr);
}

inline void replay(const Graph& graph) {
  ++sim_state.replays, sim_state.busy = 1;
  for (auto& allocation : graph.outside)
    if (allocation.expired()) PADDLE_THROW(common::errors::Fatal("The graph uses a tensor that has been freed"));
  if (sim_state.dry) return;
  InKernel inside;
  for (auto& node : graph.nodes) node();
}

inline void add_graphs(C_DeviceInterface& device) {
  device.cuda_stream_begin_capture = [](const C_Device, C_Stream, C_StreamCaptureMode) {
    return begin_capture(), C_SUCCESS;
  };
  device.cuda_stream_end_captrue = [](const C_Device, C_Stream, C_CudaGraph* graph) {
    return *graph = reinterpret_cast<C_CudaGraph>(end_capture()), C_SUCCESS;
  };
  device.cuda_stream_capture_info = [](const C_Device, C_Stream, C_StreamCaptureStatus* status, auto*, auto*, auto*,
                                       void**, size_t*) {
    return *status = capture.graph ? C_StreamCaptureStatusActive : C_StreamCaptureStatusNone, C_SUCCESS;
  };
  device.cuda_graph_get_nodes = [](C_CudaGraph graph, C_CudaGraphNode*, size_t* count) {
    return *count = reinterpret_cast<Graph*>(graph)->nodes.size(), C_SUCCESS;
  };
  device.cuda_graph_instantiate = [](C_GraphExec* executable, C_CudaGraph* graph, void**, char*, size_t) {
    return *executable = reinterpret_cast<C_GraphExec>(*graph), C_SUCCESS;
  };
  device.cuda_graph_launch = [](const C_Device, C_GraphExec executable, C_Stream) {
    return replay(*reinterpret_cast<Graph*>(executable)), C_SUCCESS;
  };
  device.cuda_graph_destroy = [](C_CudaGraph graph) { return delete reinterpret_cast<Graph*>(graph), C_SUCCESS; };
  device.get_parameter_setter_for_exec_graph = [](C_CudaGraph, C_GraphHookManager* hooks) {
    return *hooks = {}, C_SUCCESS;
  };
  // Paddle makes these before a capture.
  device.init_blas_handle = [](const C_Device, C_BLASHandle* handle, C_Stream) {
    return *handle = C_BLASHandle(1), C_SUCCESS;
  };
  device.init_blaslt_handle = [](const C_Device, C_BLASLtHandle* handle) {
    return *handle = C_BLASLtHandle(1), C_SUCCESS;
  };
  does_nothing(device.blas_set_math_mode), does_nothing(device.destroy_blas_handle);
  does_nothing(device.destroy_blaslt_handle);
  does_nothing(device.cuda_graph_exec_destroy), does_nothing(device.cuda_thread_exchange_stream_capthure_mode);
}

extern "C" {
const char* sim_capture_trace() { return capture.trace.c_str(); }
const char* sim_capture_fault() { return capture.fault.c_str(); }
bool sim_capturing() { return capturing(); }
void sim_record(const char* description, void (*work)()) { record(description, work); }  // a launch of Triton's
}
