// Stands in for TensorFlow's CUDA kernels.
//
// The registry keeps every entry, with its dtypes and its arguments in host memory, so ops are
// placed as on a real GPU. Only the code changes: an entry now makes the CPU's kernel, and runs it
// with the habits by which the CUDA one differs. Kernels that are the same code on every device are
// left alone, and so crash if they touch a GPU's memory.

#include <cstring>
#include <memory>
#include <regex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "memory.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "tsl/platform/tensor_float_32_utils.h"

namespace tensorflow {
void* GlobalKernelRegistry();
}

namespace {

using namespace tensorflow;
using kernel_factory::OpKernelFactory;

// No header declares the registry. This is how TensorFlow 2.22 lays it out.
struct Entry {
  KernelDef definition;
  std::string class_name;
  std::unique_ptr<OpKernelFactory> factory;
};
struct Registry {
  mutex lock;
  std::unordered_multimap<std::string, Entry> entries;
};

auto& Entries() { return static_cast<Registry*>(GlobalKernelRegistry())->entries; }

// Errors that only the CPU's kernels raise.
const std::regex kUnnoticed(
    "is not in \\[|does not index into|is out of range \\[|division by zero|"
    "negative integer powers|outside the valid range");
const std::regex kWritesInAnyOrder("(Tensor|Resource)Scatter(Nd)?Update");
const std::regex kMultiplies("(Batch)?MatMul(V.)?");

// Returns a copy with its `count` equal parts in the opposite order.
Tensor Reversed(const Tensor& tensor, int64_t count) {
  Tensor copy = tensor::DeepCopy(tensor);
  size_t size = tensor.TotalBytes() / count;
  for (int64_t n = 0; n < count; n++) {
    memcpy(static_cast<char*>(copy.data()) + n * size,
           static_cast<char*>(tensor.data()) + (count - 1 - n) * size, size);
  }
  return copy;
}

// Returns a copy with the ten bits of mantissa that TF32 has.
Tensor AsTf32(const Tensor& tensor) {
  Tensor copy = tensor::DeepCopy(tensor);
  auto* bits = static_cast<uint32_t*>(copy.data());
  for (int64_t n = 0; n < copy.NumElements(); n++) bits[n] &= ~uint32_t{0x1FFF};
  return copy;
}

class SimulatedKernel : public OpKernel {
 public:
  SimulatedKernel(OpKernelConstruction* construction, OpKernelFactory& of_cpu)
      : OpKernel(construction),
        inner_(of_cpu.Create(construction)),
        writes_(std::regex_match(type_string(), kWritesInAnyOrder)),
        multiplies_(std::regex_match(type_string(), kMultiplies) && input_type(0) == DT_FLOAT) {}

  void Compute(OpKernelContext* context) override {
    Access access;
    std::vector<std::pair<int, Tensor>> changed = ChangedInputs(context);
    auto exchange = [&] {
      for (auto& [n, tensor] : changed) std::swap(const_cast<Tensor&>(context->input(n)), tensor);
    };
    exchange();
    inner_->Compute(context);
    exchange();
    if (!context->status().ok() && std::regex_search(context->status().ToString(), kUnnoticed)) {
      GiveZeros(context);
    }
  }

 private:
  std::vector<std::pair<int, Tensor>> ChangedInputs(OpKernelContext* context) const {
    if (multiplies_ && tsl::tensor_float_32_execution_enabled()) {
      return {{0, AsTf32(context->input(0))}, {1, AsTf32(context->input(1))}};
    }
    if (writes_ && context->input(1).NumElements() && context->input(2).NumElements()) {
      // So that of a repeated position's values, the first stays.
      const Tensor &indices = context->input(1), &values = context->input(2);
      bool is_table = type_string() != "ResourceScatterUpdate" && indices.dims() > 1;
      int64_t count = indices.NumElements() / (is_table ? indices.dim_size(indices.dims() - 1) : 1);
      if (values.NumElements() % count == 0) {
        return {{1, Reversed(indices, count)}, {2, Reversed(values, count)}};
      }
    }
    return {};
  }

  static void GiveZeros(OpKernelContext* context) {
    for (int n = 0; n < context->num_outputs(); n++) {
      Tensor* output = context->mutable_output(n);
      if (output == nullptr) return;
      if (output->NumElements()) memset(output->data(), 0, output->TotalBytes());
    }
    const_cast<absl::Status&>(context->status()) = absl::OkStatus();
  }

  std::unique_ptr<OpKernel> inner_;
  bool writes_, multiplies_;
};

class SimulatedFactory : public OpKernelFactory {
 public:
  explicit SimulatedFactory(Entry& entry)
      : class_name_(entry.class_name), original_(std::move(entry.factory)) {}

  OpKernel* Create(OpKernelConstruction* construction) override {
    const NodeDef& node = construction->def();
    const KernelDef* of_cpu = nullptr;
    std::string cpu_class;
    absl::Status found = FindKernelDef(DeviceType(DEVICE_CPU), node, &of_cpu, &cpu_class);
    if (cpu_class == class_name_) return original_->Create(construction);
    for (auto& [key, entry] : Entries()) {
      if (of_cpu && entry.class_name == cpu_class && entry.definition.op() == node.op() &&
          entry.definition.SerializeAsString() == of_cpu->SerializeAsString()) {
        return new SimulatedKernel(construction, *entry.factory);
      }
    }
    construction->SetStatus(absl::UnimplementedError("not simulated: " + found.ToString()));
    return nullptr;
  }

 private:
  std::string class_name_;
  std::unique_ptr<OpKernelFactory> original_;
};

}  // namespace

void SimulateKernels() {
  for (auto& [key, entry] : Entries()) {
    if (entry.definition.device_type() == DEVICE_GPU) {
      entry.factory = std::make_unique<SimulatedFactory>(entry);
    }
  }
}
