// nibble-moe: quantized Mixture-of-Experts layers on generated CUDA kernels. Link with -lnibble_moe_c.
// Generated from capi/src by `make surface`. docs/c.md is the manual.
//
// Every struct starts with its `size`, which the caller sets to `sizeof` the struct. Later releases
// only add fields at the end, so a program keeps working with them. A field that is zero takes its
// default. No function keeps a pointer that it is given, unless it says so.

#ifndef NIBBLE_MOE_H
#define NIBBLE_MOE_H

#include <stddef.h>
#include <stdint.h>

// A whole MoE block: the router, the routed experts and what surrounds them.
#define NIBBLE_MOE_KIND_BLOCK 0

// Routed experts, whose calls bring their routing.
#define NIBBLE_MOE_KIND_LAYER 1

// One matrix.
#define NIBBLE_MOE_KIND_LINEAR 2

// The host's memory, or the CPU device, which is a slow reference that needs no GPU.
#define NIBBLE_MOE_DEVICE_CPU 1

// The first GPU. `NIBBLE_MOE_DEVICE_CUDA + n` is GPU n, in its primary context.
#define NIBBLE_MOE_DEVICE_CUDA 256

// Bytes, such as two packed 4-bit weights.
#define NIBBLE_MOE_DTYPE_U8 1

#define NIBBLE_MOE_DTYPE_I8 2

#define NIBBLE_MOE_DTYPE_I32 3

#define NIBBLE_MOE_DTYPE_F8_E4M3 4

#define NIBBLE_MOE_DTYPE_F8_E5M2 5

#define NIBBLE_MOE_DTYPE_F8_E8M0 6

#define NIBBLE_MOE_DTYPE_F16 7

#define NIBBLE_MOE_DTYPE_BF16 8

#define NIBBLE_MOE_DTYPE_F32 9

#define NIBBLE_MOE_DTYPE_I64 10

// Kernels from `nibble-moe compile`. It is machine code, so trust it as you would a library.
typedef struct nibble_moe_bundle nibble_moe_bundle;

// A Hugging Face model. Its files are mapped. Once one is written in place, building from it
// fails, but the modules that were built still work.
typedef struct nibble_moe_checkpoint nibble_moe_checkpoint;

// A layer, a linear or a block with its packed weights, on one device. Threads may share it.
typedef struct nibble_moe_module nibble_moe_module;

// Valid ways to run a call, each with other kernels.
typedef struct nibble_moe_schedules nibble_moe_schedules;

// `NIBBLE_MOE_OK`, or a kind of failure. Later releases may add kinds.
typedef int32_t nibble_moe_status;

// The sizes that kernels are specialised for. A linear has only the first two.
typedef struct nibble_moe_shape {
  size_t size;
  // The width of the input.
  size_t hidden;
  // The width between an expert's two matrices, or of a linear's output.
  size_t intermediate;
  // Over all ranks.
  size_t experts;
  size_t top_k;
  // The id of the first expert that this rank holds.
  size_t first_local_expert;
  // How many it holds. By default, all from the first.
  size_t local_expert_count;
  // The combined width of a block's shared experts. By default, `intermediate`.
  size_t shared;
  // The routed experts' width in a block with latent projections. By default, `hidden`.
  size_t latent;
} nibble_moe_shape;

// A row-major array in the host's own memory.
typedef struct nibble_moe_tensor {
  size_t size;
  // For a weight, its name in the declaration, such as "down.scale". Otherwise unused.
  const char *name;
  // Only `out` is written.
  const void *data;
  // `NIBBLE_MOE_DEVICE_CPU` or `NIBBLE_MOE_DEVICE_CUDA + n`. Required.
  int32_t device;
  // One of the `NIBBLE_MOE_DTYPE_` constants. Required.
  int32_t dtype;
  // The length of `shape`.
  size_t ndim;
  // Outermost first.
  const size_t *shape;
  // The elements from one run of the last axis to the next. By default there are no gaps.
  size_t row_stride;
} nibble_moe_tensor;

// How a module is built.
typedef struct nibble_moe_options {
  size_t size;
  // `NIBBLE_MOE_DEVICE_CPU` or `NIBBLE_MOE_DEVICE_CUDA + n`. Required.
  int32_t device;
  // If not zero, kernels do not overlap by programmatic dependent launch. It changes no result.
  int32_t no_pdl;
  // The most tokens in one call. By default, 8192.
  size_t max_tokens;
  // What the activations are quantized to: "bf16", "fp8", "mxfp8" or "nvfp4". By
  // default, what is declared, and for a checkpoint "bf16".
  const char *activations;
  // The path of a file from `nibble-moe tune`.
  const char *tuning;
  // Where to take the kernels from, so that NVRTC is not needed.
  const struct nibble_moe_bundle *bundle;
  // If not zero, a token's result has the same bits in every batch, and small ones are slower.
  size_t batch_invariant;
} nibble_moe_options;

// What to take from a checkpoint. The outputs of all ranks add up to the whole block's.
typedef struct nibble_moe_part {
  size_t size;
  // `NIBBLE_MOE_KIND_BLOCK`, `NIBBLE_MOE_KIND_LAYER` or `NIBBLE_MOE_KIND_LINEAR`.
  size_t kind;
  // A block's prefix, or a matrix such as "lm_head". By default, the model's only block.
  const char *name;
  // Which part of each expert's width, from 0.
  size_t tensor_rank;
  // Of how many. By default, 1.
  size_t tensor_ranks;
  // Which range of the experts, from 0.
  size_t expert_rank;
  // Of how many. By default, 1.
  size_t expert_ranks;
} nibble_moe_part;

// One call. All its memory is on the module's device, and what is written overlaps nothing else.
//
// A layer takes `ids` and `weights`, or `logits`, or `ids` and `logits`. A block may take `ids`, in
// place of its router's choice.
typedef struct nibble_moe_call {
  size_t size;
  // `[tokens, input_width]`, with each row aligned to 16 bytes.
  const struct nibble_moe_tensor *x;
  // `[tokens, output_width]`, with each row aligned to 16 bytes.
  const struct nibble_moe_tensor *out;
  // Dense I32 or I64 `[tokens, top_k]`. An id of no local expert adds nothing.
  const struct nibble_moe_tensor *ids;
  // Dense F32 `[tokens, top_k]`, used as given.
  const struct nibble_moe_tensor *weights;
  // F32, BF16 or F16 `[tokens, experts]`, for the declared routing.
  const struct nibble_moe_tensor *logits;
  // Aligned to 256 bytes, with any contents. Modules may share it, on one stream at a time.
  void *workspace;
  size_t workspace_bytes;
  // A `cudaStream_t` or `CUstream` of the device's primary context. By default, the default one.
  void *stream;
} nibble_moe_call;

// What a host needs to know to call a module.
typedef struct nibble_moe_info {
  size_t size;
  size_t input_width;
  size_t output_width;
  int32_t input_dtype;
  int32_t output_dtype;
  // Over all ranks. A linear has 1.
  size_t experts;
  // A linear has 1.
  size_t top_k;
  size_t max_tokens;
  // What did not apply of a tuning file, a bundle or the FP8 path, or "". Like every warning,
  // it has been printed on standard error. It lasts as long as the module.
  const char *warnings;
} nibble_moe_info;

// Success.
#define NIBBLE_MOE_OK 0

// An argument is null, out of range, or asks for something that the module does not do.
#define NIBBLE_MOE_ERROR_ARGUMENT 1

// A declaration does not parse, or its layouts or tiles do not work at these sizes.
#define NIBBLE_MOE_ERROR_DECLARATION 2

// A tensor is missing or unexpected, or has the wrong type, shape, layout, device or values.
#define NIBBLE_MOE_ERROR_TENSOR 3

// A checkpoint, bundle or tuning file is missing or damaged, or a bundle lacks the kernels.
#define NIBBLE_MOE_ERROR_FILE 4

// This release cannot run that checkpoint or that GPU, or does not know a field that is set.
#define NIBBLE_MOE_ERROR_UNSUPPORTED 5

// There is no driver or no such GPU, memory ran out, or the driver reports a failure.
#define NIBBLE_MOE_ERROR_DEVICE 6

// NVRTC cannot be found, or rejects a kernel.
#define NIBBLE_MOE_ERROR_COMPILER 7

// A bug in nibble-moe.
#define NIBBLE_MOE_ERROR_INTERNAL 8

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Builds the `pub` layer, linear or block called `name` in a declaration's text, or with a null
// name the only one. The tensors are on the host or on the module's device, and are copied.
// It may compile, allocate and wait for the device.
nibble_moe_status nibble_moe_create(const char *declaration,
                                    const char *name,
                                    const struct nibble_moe_shape *shape,
                                    const struct nibble_moe_tensor *tensors,
                                    size_t tensor_count,
                                    const struct nibble_moe_options *options,
                                    struct nibble_moe_module **module);

// Reads a bundle's file.
nibble_moe_status nibble_moe_bundle_open(const char *path, struct nibble_moe_bundle **bundle);

// Reads a bundle in memory, at any alignment. The bytes must stay as they are until it is freed.
nibble_moe_status nibble_moe_bundle_from_bytes(const void *bytes,
                                               size_t length,
                                               struct nibble_moe_bundle **bundle);

// Frees a bundle, or nothing if it is null. Modules that were built with it stay valid.
void nibble_moe_bundle_free(struct nibble_moe_bundle *bundle);

// Opens a folder, or a model in the Hugging Face cache by its name. Nothing is downloaded.
nibble_moe_status nibble_moe_checkpoint_open(const char *model,
                                             struct nibble_moe_checkpoint **checkpoint);

// The same, where `families` is null or the path of a `.moe` file that declares the model's family.
nibble_moe_status nibble_moe_checkpoint_open_with_families(const char *model,
                                                           const char *families,
                                                           struct nibble_moe_checkpoint **checkpoint);

// The prefix of each MoE block in layer order, and null after the last. It lasts as long as the
// checkpoint.
const char *nibble_moe_checkpoint_block(const struct nibble_moe_checkpoint *checkpoint,
                                        size_t index);

// Frees a checkpoint, or nothing if it is null. Modules from it stay valid.
void nibble_moe_checkpoint_free(struct nibble_moe_checkpoint *checkpoint);

// Builds a module from a checkpoint. It may compile, allocate and wait for the device.
nibble_moe_status nibble_moe_load(const struct nibble_moe_checkpoint *checkpoint,
                                  const struct nibble_moe_part *part,
                                  const struct nibble_moe_options *options,
                                  struct nibble_moe_module **module);

// Queues a call on its stream. It never compiles, allocates device memory or waits for the GPU, so
// a CUDA graph can capture it. It does block while another thread replaces any weights on its
// device. The call's memory must last until it has run. The CPU is done when it returns.
nibble_moe_status nibble_moe_launch(const struct nibble_moe_module *module,
                                    const struct nibble_moe_call *call);

// Fills in `info`, whose `size` the caller has set.
nibble_moe_status nibble_moe_describe(const struct nibble_moe_module *module,
                                      struct nibble_moe_info *info);

// Gives the size of a workspace for calls of up to this many tokens. On the CPU it is 0.
nibble_moe_status nibble_moe_workspace_bytes(const struct nibble_moe_module *module,
                                             size_t tokens,
                                             size_t *bytes);

// Takes all the tensors anew and keeps every address, so that captured graphs stay valid. It waits
// for the device, so no stream may be capturing. If it refuses them, nothing changes.
nibble_moe_status nibble_moe_replace_weights(const struct nibble_moe_module *module,
                                             const struct nibble_moe_tensor *tensors,
                                             size_t tensor_count);

// The same for some local routed experts. It takes just the tensors that have an expert axis, with
// only these experts on it.
nibble_moe_status nibble_moe_replace_experts(const struct nibble_moe_module *module,
                                             size_t first_expert,
                                             size_t expert_count,
                                             const struct nibble_moe_tensor *tensors,
                                             size_t tensor_count);

// Waits for the device and frees a module, or does nothing if it is null. A graph that has captured
// its calls keeps what they use.
void nibble_moe_free(struct nibble_moe_module *module);

// Lists a layer's or a linear's schedules for a call of this many tokens: the one in use, then the
// others that are worth timing. The CPU has none.
nibble_moe_status nibble_moe_schedules_list(const struct nibble_moe_module *module,
                                            size_t tokens,
                                            struct nibble_moe_schedules **schedules);

// Describes each schedule for people, and is null after the last. It lasts as long as the list.
const char *nibble_moe_schedules_text(const struct nibble_moe_schedules *schedules, size_t index);

// Makes another module, which runs calls of `least_tokens` to `most_tokens` with a schedule of the
// list, whatever is declared or tuned, and all others as `module` does. It may compile. The two
// share their weights, and either may be freed first.
nibble_moe_status nibble_moe_with_schedule(const struct nibble_moe_module *module,
                                           size_t least_tokens,
                                           size_t most_tokens,
                                           const struct nibble_moe_schedules *schedules,
                                           size_t index,
                                           struct nibble_moe_module **forced);

// Frees a list, or does nothing if it is null.
void nibble_moe_schedules_free(struct nibble_moe_schedules *schedules);

// The message of this thread's latest failure, in UTF-8. It is valid until the next one.
const char *nibble_moe_last_error(void);

// The library's release, such as "0.1.0".
const char *nibble_moe_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NIBBLE_MOE_H */
