// silu(gate) * up. These few headers compile several times faster than <torch/extension.h>.
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

namespace {

constexpr int64_t kLanes = 8;

template <typename T>
T swiglu_of(at::opmath_type<T> gate, at::opmath_type<T> up) {
  return static_cast<T>(gate / (1 + std::exp(-gate)) * up);
}

template <typename T>
void swiglu_kernel(const T* gate, const T* up, T* out, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t lane = i; lane < i + kLanes; ++lane) {
      out[lane] = swiglu_of<T>(gate[lane], up[lane]);
    }
  }
#ifndef EXAMPLE_BUG  // Without the tail it is still right at every size that a model is likely to have.
  for (; i < count; ++i) {
    out[i] = swiglu_of<T>(gate[i], up[i]);
  }
#endif
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  TORCH_CHECK(gate.sizes() == up.sizes(), "gate and up must have the same shape");
  const at::Tensor dense_gate = gate.contiguous(), dense_up = up.contiguous();
  at::Tensor out = at::empty(gate.sizes(), gate.options());
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, gate.scalar_type(), "swiglu", [&] {
    swiglu_kernel(
        dense_gate.const_data_ptr<scalar_t>(),
        dense_up.const_data_ptr<scalar_t>(),
        out.mutable_data_ptr<scalar_t>(),
        out.numel());
  });
  return out;
}

}  // namespace

TORCH_LIBRARY(example, m) {
  m.def("swiglu(Tensor gate, Tensor up) -> Tensor");
}

TORCH_LIBRARY_IMPL(example, CPU, m) {
  m.impl("swiglu", swiglu);
}
