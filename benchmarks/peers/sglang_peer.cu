// C entry points around SGLang's top-k v2, for timing through ctypes. SGLang's own code chooses and
// launches the kernels. They write unsorted int32 indices of float32 rows, for k up to 2048.
#include <deepseek_v4/topk_v2.cuh>
#include <occupancy/cluster_probe.cuh>

using Selection = sglang::TopKKernel</*kUsePDL=*/true>;

// SGLang asks TVM's runtime for the stream. Answering here saves linking that runtime.
static cudaStream_t current_stream;
extern "C" void* TVMFFIEnvGetStream(int32_t, int32_t) { return current_stream; }

// SGLang compiles for the number of clusters that the card runs at once. `counts` gets that number
// for clusters of 8 and of 16 blocks, first as compiled and then as this card has it.
extern "C" void sglang_clusters(int* counts) {
  counts[0] = sglang::kNumPersistentClusters;
  counts[1] = sglang::kMaxCluster16BatchSize;
  counts[2] = sglang::get_max_active_clusters(8, 2);
  counts[3] = sglang::get_max_active_clusters(16, 1);
}

// Chooses the rows that get a cluster each. `plan` has room for rows + 1 items of 8 bytes.
extern "C" int sglang_plan(const uint32_t* lengths, sglang::PlanItem* plan, int rows,
                           cudaStream_t stream) {
  constexpr int kOwnThreshold = -1;
  sglang::topk_plan_cluster<<<1, sglang::kBlockSize, 0, stream>>>(lengths, plan, rows,
                                                                  kOwnThreshold);
  return cudaGetLastError();
}

extern "C" int sglang_float32(const float* in, int* indices, const int* lengths,
                              const sglang::PlanItem* plan, int rows, int n, int k,
                              cudaStream_t stream) {
  sglang::TopKPagedParams job{};
  job.scores = in, job.score_stride = n, job.seq_lens = lengths, job.batch_size = rows;
  job.page_indices = indices, job.out_stride = job.out_cols = job.topk = k;
  job.metadata = plan, job.static_cluster_floor = Selection::get_static_cluster_floor(rows);
  DLDevice device{kDLCUDA};
  cudaGetDevice(&device.device_id);
  current_stream = stream;
  Selection::launch<sglang::TopKMode::INDICES>(job, n, device);
  return cudaGetLastError();
}
