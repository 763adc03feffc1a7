// The 16-bit kernels that a GPU has and Paddle's CPU build lacks, and the product as cuBLAS does it.
#pragma once

#include "graphs.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

using phi::DataType;
using phi::DenseTensor;
using Context = phi::DeviceContext;
using In = const DenseTensor&;
using Out = DenseTensor*;

template <class From, class To, class Function>
void transform(const Context& context, In x, Out out, Function function) {
  out->Resize(x.dims());
  To* to = context.Alloc<To>(out);
  const From* from = x.data<From>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) to[i] = function(from[i]);
}

// An argument of a kernel for the type `Half`, as the fp32 kernel takes it.
template <class Half, class T>
struct Widened {
  T value;
  Widened(const Context&, T given) : value(given) {}
  T get() { return value; }
};

template <class Half>
struct Widened<Half, In> {
  DenseTensor value;
  Widened(const Context& context, In x) {
    if (x.dtype() != phi::CppTypeToDataType<Half>::Type()) value = x;
    else if (!x.initialized()) value.Resize(x.dims());
    else transform<Half, float>(context, x, &value, [](Half v) { return float(v); });
  }
  In get() { return value; }
};

template <class Half>
struct Widened<Half, Out> {
  const Context& context;
  DenseTensor *out, value;
  Widened(const Context& c, Out o) : context(c), out(o) {
    if (out) value.Resize(out->dims());
  }
  Out get() { return out && out->dtype() == phi::CppTypeToDataType<Half>::Type() ? &value : out; }
  ~Widened() {
    if (value.has_allocation()) transform<float, Half>(context, value, out, [](float v) { return Half(v); });
  }
};

inline phi::Kernel& kernel_of(const char* name, phi::Backend backend, DataType type) {
  return phi::KernelFactory::Instance().kernels()[name][{backend, phi::DataLayout::ALL_LAYOUT, type}];
}

// `function` in place of the kernel's own. Only Paddle's static graphs would call the other form, which aborts.
inline phi::Kernel with_function(const phi::Kernel& kernel, void* function) {
  phi::Kernel changed([](phi::KernelContext*) { abort(); }, function);
  *changed.mutable_args_def() = kernel.args_def();
  return changed;
}

// `Instance` gives each kernel a variable of its own for the fp32 function.
template <int Instance, class Half, class... Arguments>
void add_by_fp32(const char* name, phi::Backend backend) {
  const phi::Kernel wide = kernel_of(name, backend, DataType::FLOAT32);
  static auto function = wide.GetVariadicKernelFn<void (*)(const Context&, Arguments...)>();
  void (*narrow)(const Context&, Arguments...) = [](const Context& context, Arguments... arguments) {
    function(context, Widened<Half, Arguments>(context, arguments).get()...);
  };
  kernel_of(name, backend, phi::CppTypeToDataType<Half>::Type()) = with_function(wide, reinterpret_cast<void*>(narrow));
}

template <class Half>
void add_half_kernels(phi::Backend backend) {
  using Maybe = const paddle::optional<DenseTensor>&;  // fp32 beside 16-bit rows, as on a GPU
  add_by_fp32<__LINE__, Half, In, In, bool, bool, Out>("matmul", backend);
  add_by_fp32<__LINE__, Half, In, In, In, bool, bool, Out, Out>("matmul_grad", backend);
  add_by_fp32<__LINE__, Half, In, In, Out>("add", backend);
  add_by_fp32<__LINE__, Half, In, In, In, int, Out, Out>("add_grad", backend);
  add_by_fp32<__LINE__, Half, In, In, Out>("multiply", backend);
  add_by_fp32<__LINE__, Half, In, In, In, int, Out, Out>("multiply_grad", backend);
  add_by_fp32<__LINE__, Half, In, Out>("relu", backend);
  add_by_fp32<__LINE__, Half, In, In, Out>("relu_grad", backend);
  add_by_fp32<__LINE__, Half, In, Out>("sigmoid", backend);
  add_by_fp32<__LINE__, Half, In, In, Out>("sigmoid_grad", backend);
  add_by_fp32<__LINE__, Half, In, Maybe, Maybe, float, int, Out, Out, Out>("layer_norm", backend);
  add_by_fp32<__LINE__, Half, In, Maybe, Maybe, In, In, In, float, int, Out, Out, Out>("layer_norm_grad", backend);
}

// Whether both operands have batch axes, and these differ. Paddle's "case 14" then waits for the whole device.
inline bool broadcasts_batch(In a, In b) {
  const auto batch = [](In x) {
    std::vector<int64_t> axes;
    for (int i = 0; i < x.dims().size() - 2; ++i)
      if (x.dims()[i] != 1 || !axes.empty()) axes.push_back(x.dims()[i]);
    return axes;
  };
  return !batch(a).empty() && !batch(b).empty() && batch(a) != batch(b);
}

template <DataType type>
void adapt_matmul(phi::Backend backend) {
  using Matmul = void (*)(const Context&, In, In, bool, bool, Out);
  phi::Kernel& kernel = kernel_of("matmul", backend, type);
  static auto function = kernel.GetVariadicKernelFn<Matmul>();
  Matmul adapted = [](const Context& context, In a, In b, bool transpose_a, bool transpose_b, Out out) {
    if (broadcasts_batch(a, b)) host_waits("a product that broadcasts its batch axes");
    if (sim_state.dry) return void(context.Alloc(out, type));
    if (type != DataType::FLOAT32 || !sim_state.tf32) return function(context, a, b, transpose_a, transpose_b, out);
    const auto to_ten_bits = [](float v) {
      return __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, v) + 0x1000) & 0xffffe000);
    };
    DenseTensor left, right;
    transform<float, float>(context, a, &left, to_ten_bits), transform<float, float>(context, b, &right, to_ten_bits);
    function(context, left, right, transpose_a, transpose_b, out);
  };
  kernel = with_function(kernel, reinterpret_cast<void*>(adapted));
}
