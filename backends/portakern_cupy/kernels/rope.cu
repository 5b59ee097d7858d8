// RoPE, with or without a preceding RMS norm, for one or two arrays in one launch.
//
// A team of lanes works on one head of a token at a time, and each lane on one run of
// it. Where heads are too short for a whole warp, its teams take neighbouring tokens. A
// team takes several of its token's heads in turn: they share one read of the tables,
// and the loads of a batch of heads are in flight together.
#include "tensor.cuh"

struct RopeOperand {
  Tensor x, out, weight;
  int64 warps;
  int token_warps;  // warps that share a token's heads
  int heads;
  int64 tokens;  // in all batch rows
  int lanes;     // that share a head: a power of two, from 2 to a whole warp
};

struct RopeJob {
  RopeOperand first, second;
  Tensor cos, sin, positions, offsets;
  int64 offset, table_rows;
  double eps;
  int seq, dim, pairs, inverse;
};

enum Norm { kNoNorm, kEachHead, kAcrossHeads };

constexpr int kBatchHeads = 8;

// A lane's run in one pass over a head. Two neighbouring lanes hold kRun whole pairs
// between them or, beyond the last pair, two neighbouring runs. The host picks kRun so
// that no run straddles the end of a head, of its rotated part or of that part's half.
template <int kRun, bool kInterleaved>
struct LanePlace {
  int first_pair, column;
  bool second, rotated, present;

  // Only a team that is a whole warp makes several passes.
  DEVICE LanePlace(const RopeJob& job, int lanes, bool has_token, int pass) {
    first_pair = (pass * kWarpSize + (lane_id() & (lanes - 1))) / 2 * kRun;
    second = lane_id() % 2;
    const bool halves = !kInterleaved && first_pair < job.pairs;
    column = halves ? first_pair + second * job.pairs : 2 * first_pair + second * kRun;
    rotated = column < 2 * job.pairs;
    present = has_token && column < job.dim;
  }
};

// Turns a run into x * cos + partner * sin, with the partner's sign folded into `sin`.
template <class S, int kRun, bool kInterleaved>
class Rotation {
 public:
  using Values = Run<S, kRun>;

  // A position outside the table reads row 0 and turns it into NaN.
  DEVICE Rotation(const RopeJob& job, int64 batch, int64 position,
                  const LanePlace<kRun, kInterleaved>& place)
      : rotated_(place.rotated) {
    constexpr int kPairs = kWithinLane ? kRun / 2 : kRun;
    const bool inside = position >= 0 && position < job.table_rows;
    const auto read = [&](const Tensor& table) {
      return read_run<S, kPairs>(table, table.row(batch, 0, inside ? position : 0),
                                 kWithinLane ? place.column / 2 : place.first_pair,
                                 job.pairs);
    };
    const auto cos = read(job.cos), sin = read(job.sin);
    const S sign = !inside ? not_a_number<S>() : job.inverse ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool second = kWithinLane ? i % 2 : place.second;
      cos_.at[i] = cos.at[i * kPairs / kRun];
      sin_.at[i] = sin.at[i * kPairs / kRun] * (second ? sign : -sign);
    }
  }

  // All lanes call it.
  DEVICE Values operator()(const Values& x) const {
    Values turned;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      S partner;
      if constexpr (kWithinLane) {
        partner = x.at[i ^ 1];
      } else {
        partner = __shfl_xor_sync(kAllLanes, x.at[i], 1);
      }
      turned.at[i] = rotated_ ? x.at[i] * cos_.at[i] + partner * sin_.at[i] : x.at[i];
    }
    return turned;
  }

 private:
  static constexpr bool kWithinLane = kInterleaved && kRun > 1;

  Values cos_, sin_;
  bool rotated_;
};

// One token's heads of an operand. A lane writes only what it has read itself, so `out`
// may be `x`.
template <class T, int kRun, bool kInterleaved, Norm kNorm>
struct TokenHeads {
  using S = Acc<T>;
  using Values = Run<S, kRun>;
  using Mine = LanePlace<kRun, kInterleaved>;
  using Loads = Run<Packed<T, kRun>, kBatchHeads>;
  using PerHead = Run<S, kBatchHeads>;

  const RopeJob& job;
  const RopeOperand& operand;
  int64 batch;
  int token;
  bool has_token;  // The last warp may have teams to spare.

  // The first pass finds the norm for all. So the host gives a norm across heads one
  // warp for the token, and long heads with their own norms one for each batch.
  DEVICE void transform(int warp, int64 position) const {
    const bool in_place = kNorm == kNoNorm && operand.x.data == operand.out.data;
    PerHead factors;
    if constexpr (kNorm == kAcrossHeads) factors = factors_across_heads();
    for (int pass = 0; pass < passes(in_place ? 2 * job.pairs : job.dim); ++pass) {
      const Mine place = place_in(pass);
      const Rotation<S, kRun, kInterleaved> rotate(job, batch, position, place);
      Values weights;
      if constexpr (kNorm == kEachHead) weights = read_weights(0, place);
      for (int first = warp * kBatchHeads; first < operand.heads;
           first += operand.token_warps * kBatchHeads) {
        const Loads loads = read(first, place);
        if (kNorm == kEachHead && pass == 0) factors = factors_of_heads(first, loads);
        char* target = address(operand.out, first, place);
#pragma unroll
        for (int h = 0; h < kBatchHeads; ++h, target += operand.out.head_stride) {
          if (first + h >= operand.heads) break;
          Values x = unpack_run<T, kRun>(loads.at[h]);
          if constexpr (kNorm == kAcrossHeads) weights = read_weights(first + h, place);
          if constexpr (kNorm != kNoNorm) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) x.at[i] *= factors.at[h] * weights.at[i];
          }
          const auto result = convert_run<T>(rotate(x));
          if (place.present) store(target, result);
        }
      }
    }
  }

  static DEVICE int passes(int columns) { return ceil_div(columns, kWarpSize * kRun); }

  DEVICE Mine place_in(int pass) const { return {job, operand.lanes, has_token, pass}; }

  DEVICE char* address(const Tensor& tensor, int head, const Mine& place) const {
    return tensor.row(batch, head, token) + place.column * tensor.dim_stride;
  }

  DEVICE Loads read(int first, const Mine& place) const {
    const char* source = address(operand.x, first, place);
    const int heads = place.present ? operand.heads - first : 0;
    Loads loads = {};
#pragma unroll
    for (int h = 0; h < kBatchHeads; ++h, source += operand.x.head_stride) {
      if (h < heads) loads.at[h] = load<Packed<T, kRun>>(source);
    }
    return loads;
  }

  DEVICE Values read_weights(int head, const Mine& place) const {
    const Tensor& weight = operand.weight;
    return read_run<S, kRun>(weight, weight.row(0, head, 0), place.column, job.dim);
  }

  static DEVICE void add_squares(PerHead& sums, const Loads& loads) {
#pragma unroll
    for (int h = 0; h < kBatchHeads; ++h) {
      const Values x = unpack_run<T, kRun>(loads.at[h]);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums.at[h] += x.at[i] * x.at[i];
    }
  }

  // Turns a lane's sums of `count` squares into one over their root mean square.
  template <int kSums>
  DEVICE Run<S, kSums> factors_of(Run<S, kSums> sums, S count) const {
#pragma unroll 1
    for (int distance = 1; distance < operand.lanes; distance *= 2) {
#pragma unroll
      for (S& sum : sums.at) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    const S share = 1 / count;
#pragma unroll
    for (S& sum : sums.at) sum = rsqrt(sum * share + S(job.eps));
    return sums;
  }

  // Most heads take one pass, and so are read only once.
  DEVICE PerHead factors_of_heads(int first, const Loads& first_pass) const {
    PerHead sums = {};
    for (int pass = 1; pass < passes(job.dim); ++pass) {
      add_squares(sums, read(first, place_in(pass)));
    }
    add_squares(sums, first_pass);
    return factors_of(sums, S(job.dim));
  }

  // Reading the heads again afterwards costs little, as they are then in the cache.
  DEVICE PerHead factors_across_heads() const {
    PerHead sums = {}, factors;
    for (int first = 0; first < operand.heads; first += kBatchHeads) {
      for (int pass = 0; pass < passes(job.dim); ++pass) {
        add_squares(sums, read(first, place_in(pass)));
      }
    }
    S all = 0;
#pragma unroll
    for (const S sum : sums.at) all += sum;
    const S common = factors_of<1>({all}, S(job.dim) * operand.heads).at[0];
#pragma unroll
    for (S& each : factors.at) each = common;
    return factors;
  }
};

// First and Second are the TokenHeads of the two operands.
template <class First, class Second>
__global__ void __launch_bounds__(128) rope(const __grid_constant__ RopeJob job) {
  // The broadcast tells the compiler that the whole warp agrees on what follows.
  uint64 index = __shfl_sync(kAllLanes, grid_thread_id() / kWarpSize, 0);
  const bool second = index >= job.first.warps;
  const RopeOperand& operand = second ? job.second : job.first;
  if (second) index -= job.first.warps;
  if (index >= operand.warps) return;
  const int warp = peel(index, operand.token_warps);
  index = (index * kWarpSize + lane_id()) >> (__ffs(operand.lanes) - 1);
  // A spare team joins in the shuffles, with the first token's tables and no heads.
  const bool has_token = index < operand.tokens;
  if (!has_token) index = 0;
  const int token = peel(index, job.seq);
  const int64 batch = index;
  int64 position = job.offset + token;
  if (job.offsets.data) position += read_position(job.offsets, batch, 0);
  if (job.positions.data) position = read_position(job.positions, batch, token);
  if (kSame<First, Second> || !second) {
    First{job, operand, batch, token, has_token}.transform(warp, position);
  } else {
    Second{job, operand, batch, token, has_token}.transform(warp, position);
  }
}
