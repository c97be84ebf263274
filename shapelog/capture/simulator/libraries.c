/* Stand-ins for cuBLAS, cuDNN and cuFFT, as far as torch needs them to check a call and allocate
 * its results. They ask for no workspace. Other libraries fail, and meta kernels answer instead. */
#include <stdint.h>
#include <string.h>

#include "launches.h"

static char handle;
#define CREATES(name) ANSWERS(name, void *, &handle)
#define FAILS(name) int name(void) { return unanswerable(1); }

CREATES(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
int cublasGetMathMode(void *library, int *mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void *library, int *mode) { return *mode = 0; }

#define IN_EACH_PRECISION(DEFINE, routine) \
  DEFINE(cublasS##routine) DEFINE(cublasD##routine) DEFINE(cublasC##routine) DEFINE(cublasZ##routine)
IN_EACH_PRECISION(LAUNCHES, gemm_v2)
IN_EACH_PRECISION(LAUNCHES, gemv_v2)
IN_EACH_PRECISION(LAUNCHES, gemmStridedBatched)
IN_EACH_PRECISION(LAUNCHES, trsm_v2)
IN_EACH_PRECISION(LAUNCHES, trsmBatched)
IN_EACH_PRECISION(LAUNCHES, getrfBatched)
IN_EACH_PRECISION(LAUNCHES, getrsBatched)
IN_EACH_PRECISION(LAUNCHES, geqrfBatched)
IN_EACH_PRECISION(FAILS, gelsBatched) /* it answers on the host */
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasCdotu_v2)
LAUNCHES(cublasCdotc_v2)
LAUNCHES(cublasZdotu_v2)
LAUNCHES(cublasZdotc_v2)

CREATES(cublasLtCreate)
LAUNCHES(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *library, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

CREATES(cudnnCreate)
SUCCEEDS(cudnnSetStream)
int cudnnGetStream(void *library, void **stream) { *stream = 0; return 0; }
CREATES(cudnnCreateTensorDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)
SUCCEEDS(cudnnDestroyTensorDescriptor)
CREATES(cudnnCreateSpatialTransformerDescriptor)
SUCCEEDS(cudnnSetSpatialTransformerNdDescriptor)
SUCCEEDS(cudnnDestroySpatialTransformerDescriptor)

/* Convolutions and attention go through graphs. Each query finds one engine, with no notes. */

SUCCEEDS(cudnnBackendDestroyDescriptor)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
LAUNCHES(cudnnBackendExecute)
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = &handle; return 0; }

enum { CUDNN_TYPE_INT64 = 3, CUDNN_TYPE_BACKEND_DESCRIPTOR = 15, CUDNN_TYPE_INT32 = 23 };

int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *found,
                             void *values) {
  if (type == CUDNN_TYPE_INT64 && wanted) memset(values, 0, sizeof(int64_t));
  if (type == CUDNN_TYPE_INT32 && wanted) memset(values, 0, sizeof(int32_t));
  int is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  if (found) *found = is_number || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return 0;
}

/* The size that these ask for is their last argument. */
#define NO_BYTES(name, ...) int name(__VA_ARGS__, size_t *bytes) { return *bytes = 0; }
NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize,
         void *library, int mode, int ops, void *x, void *z, void *y, void *scale, void *activation)
NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize,
         void *library, int mode, int ops, void *activation, void *x)
NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void *library, int mode, int ops,
         void *x, void *y, void *dy, void *dz, void *dx, void *scale, void *activation)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnSpatialTfGridGeneratorForward)
LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
LAUNCHES(cudnnSpatialTfSamplerForward)
LAUNCHES(cudnnSpatialTfSamplerBackward)

/* Only the real cuDNN knows the sizes of these calls' results. */
FAILS(cudnnCreateRNNDescriptor)
FAILS(cudnnCreateDropoutDescriptor)
FAILS(cudnnCreateCTCLossDescriptor)

ANSWERS(cufftCreate, int, 1)
SUCCEEDS(cufftDestroy)
SUCCEEDS(cufftSetAutoAllocation)
SUCCEEDS(cufftSetStream)
SUCCEEDS(cufftSetWorkArea)
LAUNCHES(cufftXtExec)

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *input, long long input_stride,
                        long long input_distance, int input_type, void *output,
                        long long output_stride, long long output_distance, int output_type,
                        long long batch, size_t *bytes) {
  return *bytes = 0;
}

FAILS(cusolverDnCreate)
FAILS(cusparseCreate)
