// Every call of one of Paddle's kernels comes through `sim_dispatch`, to be counted and, in a capture, recorded.
//
// The kernels have hundreds of signatures. But on x86-64 Linux the floating-point arguments go in eight registers,
// and all others are words in order, so one signature can pass on any of them. A kernel's `args_def` says what
// each word is: the context, then the inputs, the attributes and the outputs.
#pragma once

#include <array>
#include <set>
#include <sstream>
#include <tuple>

#include "half_kernels.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"

using Word = intptr_t;
using Words = std::array<Word, 20>;
using Floats = std::array<double, 7>;  // the eighth register carries the number of the kernel

struct Registered {
  std::string name;
  phi::Kernel kernel;

  void call(const Floats& floats, const Words& words) const {
    std::apply([&](auto... x) { kernel.GetVariadicKernelFn<void (*)(decltype(x)...)>()(x...); },
               std::tuple_cat(floats, words));
  }
};
inline std::vector<Registered> registered;

// One call of a kernel, with copies of its arguments. Its tensors hold their addresses, and not their memory.
class RecordedCall {
 public:
  RecordedCall(const Registered& entry, const Floats& floats, const Words& words)
      : entry_(entry), floats_(floats), words_(words) {
    text_ << entry.name << std::hexfloat;
    for (const auto& input : entry.kernel.args_def().input_defs()) take_input(input.type_index);
    for (const auto& attribute : entry.kernel.args_def().attribute_defs()) take_attribute(attribute.type_index);
    for (const auto& output : entry.kernel.args_def().output_defs()) {
      if (output.type_index == typeid(Out)) {
        outputs_.push_back(reinterpret_cast<Out*>(&words_[next_++]));
      } else {
        for (Out& x : *replace_by_copy<std::vector<Out>>()) outputs_.push_back(&x);
      }
    }
  }

  // After the kernel has run, and so has allocated them.
  void take_outputs() {
    for (Out* output : outputs_) {
      if (!*output) continue;
      *output = keep(borrow(**output));
      results_.emplace_back(*output, **output);
    }
  }

  std::string description() const { return text_.str(); }

  void operator()() {
    for (auto& refill : refills_) refill();
    entry_.call(floats_, words_);
    for (auto& [found, planned] : results_) {  // a kernel may have given its result other memory
      if (planned.initialized() && found->data() != planned.data())
        memmove(planned.data(), found->data(), planned.numel() * phi::SizeOf(planned.dtype()));
      *found = planned;
    }
  }

 private:
  template <class T>
  T* keep(T value) {
    auto copy = std::make_shared<T>(std::move(value));
    return kept_.push_back(copy), copy.get();
  }

  // A kernel may move from an argument, so each replay gets a copy of the copy.
  template <class T>
  T* replace_by_copy() {
    T *copy = keep(*reinterpret_cast<const T*>(words_[next_])), *passed = keep(T());
    refills_.push_back([=] { *passed = *copy; });
    return words_[next_++] = Word(passed), copy;
  }

  DenseTensor borrow(In x) {
    text_ << " [" << x.dims() << "]" << x.dtype();
    if (!x.initialized()) return DenseTensor(std::shared_ptr<phi::Allocation>(), x.meta());
    text_ << "@" << x.data();
    const auto& holder = x.Holder();
    if (!memory.in_pool(x.data())) capture.graph->outside.push_back(holder);
    return DenseTensor(std::make_shared<phi::Allocation>(holder->ptr(), holder->size(), holder->place()), x.meta());
  }

  void take_input(std::type_index type) {
    if (type == typeid(DenseTensor)) {
      DenseTensor* x = replace_by_copy<DenseTensor>();
      *x = borrow(*x);
    } else if (type == typeid(paddle::optional<DenseTensor>)) {
      if (auto& x = *replace_by_copy<paddle::optional<DenseTensor>>()) *x = borrow(*x);
    } else if (type == typeid(std::vector<const DenseTensor*>)) {
      for (auto& x : *replace_by_copy<std::vector<const DenseTensor*>>()) x = keep(borrow(*x));
    } else {
      forbid_in_capture(entry_.name + ", whose inputs the simulated GPU cannot record"), ++next_;
    }
  }

  template <class T>
  void describe(const std::vector<T>& values) {
    for (const auto& value : values) text_ << value << ",";
  }

  void take_attribute(phi::AttributeType type) {
    using Type = phi::AttributeType;
    text_ << " ";
    switch (type) {
      case Type::BOOL: text_ << (words_[next_++] & 1); break;
      case Type::INT32: case Type::DATA_TYPE: case Type::DATA_LAYOUT: text_ << int32_t(words_[next_++]); break;
      case Type::INT64: text_ << words_[next_++]; break;
      case Type::FLOAT32: text_ << __builtin_bit_cast(std::array<float, 2>, floats_[next_float_++])[0]; break;
      case Type::FLOAT64: text_ << floats_[next_float_++]; break;
      case Type::STRING: text_ << *replace_by_copy<std::string>(); break;
      case Type::INT32S: describe(*replace_by_copy<std::vector<int32_t>>()); break;
      case Type::INT64S: describe(*replace_by_copy<std::vector<int64_t>>()); break;
      case Type::SCALAR: text_ << replace_by_copy<phi::Scalar>()->to<double>(); break;
      case Type::INT_ARRAY: describe(replace_by_copy<phi::IntArray>()->GetData()); break;
      default: forbid_in_capture(entry_.name + ", whose attributes the simulated GPU cannot record"), ++next_;
    }
  }

  const Registered& entry_;
  Floats floats_;
  Words words_;
  size_t next_ = 1, next_float_ = 0;
  std::ostringstream text_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::function<void()>> refills_;
  std::vector<Out*> outputs_;
  std::vector<std::pair<Out, DenseTensor>> results_;
};

// On a GPU these upload their arguments, or read their inputs to learn the shape of their result.
inline const std::set<std::string> kWaitingKernels = {"add_n",         "arange",  "arange_tensor", "linspace",
                                                      "masked_select", "nonzero", "unique"};

extern "C" __attribute__((visibility("hidden"))) void sim_dispatch(
    double f0, double f1, double f2, double f3, double f4, double f5, double f6, double number, Word w0, Word w1,
    Word w2, Word w3, Word w4, Word w5, Word w6, Word w7, Word w8, Word w9, Word w10, Word w11, Word w12, Word w13,
    Word w14, Word w15, Word w16, Word w17, Word w18, Word w19) {
  const Registered& entry = registered[__builtin_bit_cast(uint64_t, number)];
  const Floats floats{f0, f1, f2, f3, f4, f5, f6};
  const Words words{w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15, w16, w17, w18, w19};
  if (kernel_depth) return entry.call(floats, words);

  if (kWaitingKernels.count(entry.name)) host_waits(entry.name);
  ++sim_state.kernels, sim_state.busy = 1;
  InKernel inside;
  if (!capturing()) return entry.call(floats, words);
  auto call = std::make_shared<RecordedCall>(entry, floats, words);
  entry.call(floats, words);
  call->take_outputs();
  record(call->description(), [call, tf32 = sim_state.tf32] {  // cuBLAS chooses its kernel at the capture
    const long now = std::exchange(sim_state.tf32, tf32);
    (*call)();
    sim_state.tf32 = now;
  });
}

// An entry point of 16 bytes for each kernel, which puts its number in the eighth floating-point register.
constexpr size_t kMostKernels = 8192, kEntrySize = 16;
extern "C" __attribute__((visibility("hidden"))) char sim_entries[];
asm(R"(
  .pushsection .text
  .balign 16
sim_entries:
  .set number, 0
  .rept 8192
  .balign 16
  movl $number, %eax
  movq %rax, %xmm7
  jmp sim_dispatch
  .set number, number + 1
  .endr
  .popsection
)");

// Call it once Paddle is imported. Its CPU kernels take only memory and a stateless Eigen device from their context.
extern "C" void sim_register_kernels() {
  const auto backend = phi::TransToPhiBackend(phi::CustomPlace("sim", 0));
  auto& by_name = phi::KernelFactory::Instance().kernels();
  for (auto& [name, kernels] : by_name) {
    for (auto [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() != phi::Backend::CPU || key.layout() == phi::DataLayout::STRIDED) continue;
      const auto move_over = [=](auto& definitions) {
        for (auto& definition : definitions)
          if (definition.backend == phi::Backend::CPU) definition.backend = backend;
      };
      move_over(kernel.mutable_args_def()->input_defs()), move_over(kernel.mutable_args_def()->output_defs());
      kernels.emplace(phi::KernelKey(backend, key.layout(), key.dtype()), kernel);
    }
  }
  add_half_kernels<phi::dtype::bfloat16>(backend), add_half_kernels<phi::dtype::float16>(backend);
  adapt_matmul<DataType::FLOAT32>(backend);
  adapt_matmul<DataType::BFLOAT16>(backend), adapt_matmul<DataType::FLOAT16>(backend);

  copy_directly_in_kernels();
  registered.reserve(kMostKernels);
  for (auto& [name, kernels] : by_name) {
    for (auto& [key, kernel] : kernels) {
      if (key.backend() != backend || !kernel.GetVariadicKernelFn<void*>()) continue;
      if (registered.size() == kMostKernels) abort();
      registered.push_back({name, kernel});
      kernel = with_function(kernel, sim_entries + kEntrySize * (registered.size() - 1));
    }
  }
}
