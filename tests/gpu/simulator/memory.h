// The simulated GPUs' memory. Host code that touches it crashes, as it would with a real GPU.
#pragma once

// While one of these lives, the memory can be read and written. Copies and kernels hold one.
class Access {
 public:
  Access();
  ~Access();
};

// Makes each of TensorFlow's CUDA kernels run the CPU's code in its place. See kernels.cc.
void SimulateKernels();
