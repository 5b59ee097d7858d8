// Arrays in global memory: any strides, and a dtype known only at run time.
#pragma once

#include "numbers.cuh"

enum Dtype {
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kBool,
  kInt32,
  kInt64,
  kInt8,
  kFloat8,
};

template <class T>
constexpr Dtype kDtypeOf = kSame<T, float16>    ? kFloat16
                           : kSame<T, bfloat16> ? kBfloat16
                           : kSame<T, float32>  ? kFloat32
                                                : kFloat64;

// Strides are in bytes, and zero on an axis that is missing or broadcasts.
struct Tensor {
  char* data;  // null for an argument that was not given
  int64 batch_stride, head_stride, seq_stride, dim_stride;
  int dtype;
  int vectors;  // every row is contiguous and starts on a 16-byte boundary

  DEVICE char* row(int64 batch, int head, int64 token) const {
    return data + batch * batch_stride + head * head_stride + token * seq_stride;
  }
};

struct Shape {
  int kv_heads, group, q_len, kv_len, head_dim, value_dim, batch;
};

// A row of a tensor. One that is not present reads as zeros and is never written.
struct Row {
  char* address;
  bool present;
};

// Neighbouring elements that move in as few instructions as possible.
template <class T, int kLength>
struct alignas(sizeof(T) * kLength < 16 ? sizeof(T) * kLength : 16) Run {
  T at[kLength];
};

template <class To, class From, int kLength>
DEVICE Run<To, kLength> convert_run(const Run<From, kLength>& from) {
  Run<To, kLength> to;
  if constexpr (kIsHalf<To> && kSame<From, float> && kLength % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kLength; i += 2) {
      reinterpret_cast<unsigned&>(to.at[i]) = pack<To>(from.at[i], from.at[i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLength; ++i) to.at[i] = convert<To>(from.at[i]);
  }
  return to;
}

// A run as it is loaded. As a Run of halves it would be split into one register for
// each at once, and so wait for its load before the next could start.
template <class T, int kLength>
using Packed = typename Choice<kIsHalf<T> && kLength % 2 == 0,
                               Run<unsigned, (kLength + 1) / 2>, Run<T, kLength>>::Type;

template <class T, int kLength>
DEVICE Run<Acc<T>, kLength> unpack_run(const Packed<T, kLength>& packed) {
  if constexpr (kSame<Packed<T, kLength>, Run<T, kLength>>) {
    return convert_run<Acc<T>>(packed);
  } else {
    Run<float, kLength> run;
#pragma unroll
    for (int i = 0; i < kLength; i += 2)
      unpack<T>(packed.at[i / 2], run.at[i], run.at[i + 1]);
    return run;
  }
}

template <class T>
DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

// Calls `body` with a value of the float type that `dtype` names.
template <class Body>
DEVICE void with_float_type(int dtype, Body body) {
  if (dtype == kFloat32) {
    body(float32());
  } else if (dtype == kBfloat16) {
    body(bfloat16());
  } else if (dtype == kFloat16) {
    body(float16());
  } else {
    body(float64());
  }
}

DEVICE int64 read_integer(const Tensor& tensor, const char* address) {
  return tensor.dtype == kInt32 ? load<int>(address) : load<int64>(address);
}

constexpr int64 kFar = int64(1) << 61;

// Reads an offset or a bound, which may hold any value. Clipped to kFar, it is still
// outside every array, and adding the host's numbers to it cannot overflow.
DEVICE int64 read_position(const Tensor& tensor, int64 batch, int token) {
  return clamp(read_integer(tensor, tensor.row(batch, 0, token)), -kFar, kFar);
}

template <class S>
DEVICE S read_float(const Tensor& tensor, const char* address) {
  S value;
  with_float_type(tensor.dtype, [&](auto stored) {
    value = convert<S>(load<decltype(stored)>(address));
  });
  return value;
}

template <class S>
DEVICE void write_float(const Tensor& tensor, char* address, S value) {
  with_float_type(tensor.dtype, [&](auto stored) {
    store(address, convert<decltype(stored)>(value));
  });
}

// Reads a row from `column`, a multiple of kLength. Columns from `dim` on are zeros.
template <class T, int kLength>
DEVICE Run<T, kLength> read_stored_run(const Tensor& tensor, const char* row,
                                       int column, int dim) {
  if (tensor.vectors && column + kLength <= dim) {
    return load<Run<T, kLength>>(row + column * int64(sizeof(T)));
  }
  Run<T, kLength> run = {};
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    if (column + i < dim) run.at[i] = load<T>(row + (column + i) * tensor.dim_stride);
  }
  return run;
}

template <class T, int kLength>
DEVICE void write_stored_run(const Tensor& tensor, char* row, int column, int dim,
                             const Run<T, kLength>& run) {
  if (tensor.vectors && column + kLength <= dim) {
    store(row + column * int64(sizeof(T)), run);
    return;
  }
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    if (column + i < dim) store(row + (column + i) * tensor.dim_stride, run.at[i]);
  }
}

// The same two for a tensor of any float type.
template <class S, int kLength>
DEVICE Run<S, kLength> read_run(const Tensor& tensor, const char* row, int column,
                                int dim) {
  Run<S, kLength> run;
  with_float_type(tensor.dtype, [&](auto stored) {
    using T = decltype(stored);
    run = convert_run<S>(read_stored_run<T, kLength>(tensor, row, column, dim));
  });
  return run;
}

template <class S, int kLength>
DEVICE void write_run(const Tensor& tensor, char* row, int column, int dim,
                      const Run<S, kLength>& run) {
  with_float_type(tensor.dtype, [&](auto stored) {
    write_stored_run(tensor, row, column, dim, convert_run<decltype(stored)>(run));
  });
}
