// The C interface's contract. The data is small integers, so every device must be exact.
//
//     contract FIXTURES [cuda]
#include "../examples/host.h"

// Compiled programs rely on these places forever.
_Static_assert(offsetof(nibble_moe_tensor, dtype) == 28 && offsetof(nibble_moe_tensor, row_stride) == 48, "");
_Static_assert(offsetof(nibble_moe_options, no_pdl) == 12 && offsetof(nibble_moe_options, bundle) == 40, "");
_Static_assert(offsetof(nibble_moe_shape, latent) == 64 && offsetof(nibble_moe_part, expert_ranks) == 48, "");
_Static_assert(offsetof(nibble_moe_info, warnings) == 56 && offsetof(nibble_moe_call, stream) == 64, "");

enum { T = 6, H = 64, I = 32, E = 3, K = 2, STRIDE = H + 8 };

static const char DECLARED[] =
    "\xEF\xBB\xBF// As a Windows editor saves it, with a Latin-1 \xE9.\r\n"
    "pub layer Experts { weights: MxInt4 as Bf16, epilogue: Relu, routing: TopK, output: F32 }\r\n"
    "layer Private { weights: MxInt4 as Bf16, epilogue: Relu }\r\n"
    "pub linear Head { weights: MxInt4 as Bf16, output: F32 }\r\n";
static const nibble_moe_shape SHAPE = {sizeof SHAPE, .hidden = H, .intermediate = I, .experts = E, .top_k = K};

static host on;
static nibble_moe_options options = {sizeof options, .max_tokens = T};
static int failures;

static void expect(int line, int holds, const char *what) {
  if (!holds) ++failures, fprintf(stderr, "contract.c:%d: %s\n  last error: %s\n", line, what, nibble_moe_last_error());
}
static void expect_failure(int line, nibble_moe_status status, nibble_moe_status wanted, const char *text) {
  expect(line, status == wanted && strstr(nibble_moe_last_error(), text), text);
}
#define EXPECT(condition) expect(__LINE__, condition, #condition)
#define FAILS(call, kind, text) expect_failure(__LINE__, call, NIBBLE_MOE_ERROR_##kind, text)
#define OK(call) ((call) == NIBBLE_MOE_OK ? (void)0 : die(#call, nibble_moe_last_error()))

// A tensor of the device's memory, with a copy of an array.
#define TENSOR(tensor_name, type, array, ...)                                                            \
  ((nibble_moe_tensor){sizeof(nibble_moe_tensor), tensor_name, host_allocate(on, sizeof array, array),   \
                       on.device, NIBBLE_MOE_DTYPE_##type, sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), \
                       .shape = host_allocate(host_start(NIBBLE_MOE_DEVICE_CPU),                         \
                                              sizeof((size_t[]){__VA_ARGS__}), (size_t[]){__VA_ARGS__})})

static int mixed(unsigned seed, unsigned row, unsigned column) {
  const unsigned hash = (seed * 4099 + row * 67 + column) * 2654435761u;
  return (hash ^ hash >> 15) * 2246822519u >> 16;
}
static int input(int token, int column) { return mixed(99, token, column) % 2; }
// An expert's seed decides its matrices: 0 is up and 1 is down.
static int weight(int seed, int matrix, int row, int column) { return mixed(2 * seed + matrix, row, column) % 7 - 3; }
static int chosen(int token, int slot) { return (token + slot) % E; }
static float share(int slot) { return K - slot; }

static float up(int seed, int token, int row) {
  float sum = 0;
  for (int j = 0; j < H; ++j) sum += input(token, j) * weight(seed, 0, row, j);
  return sum;
}

static void fill(nibble_moe_tensor tensors[4], const int *seeds, size_t experts) {
  uint8_t codes[2][E][H * I / 2] = {0};
  uint16_t scales[E * H * I / 32];
  for (size_t i = 0; i < E * H * I / 32; ++i) scales[i] = to_bf16(1);
  for (size_t e = 0; e < experts; ++e)
    for (int matrix = 0; matrix < 2; ++matrix)
      for (int i = 0, columns = matrix ? I : H; i < H * I; ++i)
        codes[matrix][e][i / 2] |= (weight(seeds[e], matrix, i / columns, i % columns) & 15) << i % 2 * 4;
  tensors[0] = TENSOR("up.weight", U8, codes[0], experts, I, H / 2);
  tensors[1] = TENSOR("up.scale", BF16, scales, experts, I, H / 32);
  tensors[2] = TENSOR("down.weight", U8, codes[1], experts, H, I / 2);
  tensors[3] = TENSOR("down.scale", BF16, scales, experts, H, I / 32);
}

// How many values differ from what these experts compute. A seed of 0 is another rank's expert.
static int misses(const nibble_moe_call *call, const int seeds[E]) {
  float out[T][H];
  host_read(on, out, call->out->data, sizeof out);
  int count = 0;
  for (int t = 0; t < T; ++t)
    for (int h = 0; h < H; ++h) {
      float sum = 0;
      for (int slot = 0; slot < K; ++slot)
        for (int i = 0, seed = seeds[chosen(t, slot)]; i < I && seed; ++i)
          if (up(seed, t, i) > 0) sum += share(slot) * up(seed, t, i) * weight(seed, 1, h, i);
      count += out[t][h] != sum;
    }
  return count;
}

static nibble_moe_tensor x, out, ids, shares, logits;

// Each call has a new output, so that none can pass on another's results.
static nibble_moe_call call_of(const nibble_moe_module *module) {
  uint16_t values[T][STRIDE] = {0};
  int32_t experts[T][K];
  float weights[T][K], scores[T][E] = {0}, zeros[T][H] = {0};
  for (int t = 0; t < T; ++t) {
    for (int j = 0; j < H; ++j) values[t][j] = to_bf16(input(t, j));
    for (int s = 0; s < K; ++s) scores[t][experts[t][s] = chosen(t, s)] = weights[t][s] = share(s);
  }
  x = TENSOR(NULL, BF16, values, T, H), x.row_stride = STRIDE;
  out = TENSOR(NULL, F32, zeros, T, H), logits = TENSOR(NULL, F32, scores, T, E);
  ids = TENSOR(NULL, I32, experts, T, K), shares = TENSOR(NULL, F32, weights, T, K);
  nibble_moe_call call = {sizeof call, &x, &out, &ids, &shares, .stream = on.stream};
  OK(nibble_moe_workspace_bytes(module, T, &call.workspace_bytes));
  call.workspace = host_allocate(on, call.workspace_bytes, NULL);
  return call;
}

static const int A[E] = {1, 2, 3}, B[E] = {4, 5, 6};

static void every_route_is_exact(const nibble_moe_module *layer) {
  for (int route = 0; route < 3; ++route) {
    nibble_moe_call call = call_of(layer);
    if (route > 0) call.weights = NULL, call.logits = &logits;
    if (route > 1) call.ids = NULL;
    OK(nibble_moe_launch(layer, &call));
    EXPECT(misses(&call, A) == 0 && misses(&call, B) > T * H / 2);
  }
}

// On a GPU the call is captured once, by the host, and replayed.
static void weights_are_replaced_in_place(const nibble_moe_module *layer) {
  const nibble_moe_call call = call_of(layer);
  void *graph = NULL, *replay = NULL;
  if (on.device != NIBBLE_MOE_DEVICE_CPU) {
    CUDA(cuStreamBeginCapture_v2, (void *, int), on.stream, 0 /* global */);
    OK(nibble_moe_launch(layer, &call));
    CUDA(cuStreamEndCapture, (void *, void **), on.stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, (void **, void *, unsigned long long), &replay, graph, 0);
  }
  const int mixture[E] = {4, 2, 6}, *const expected[] = {A, B, mixture, mixture, A};
  for (int step = 0; step < 5; ++step) {
    nibble_moe_tensor tensors[4];
    fill(tensors, step == 2 ? A + 1 : step == 1 ? B : A, step == 2 ? 1 : E);
    if (step == 1 || step == 4) OK(nibble_moe_replace_weights(layer, tensors, 4));
    if (step == 2) OK(nibble_moe_replace_experts(layer, 1, 1, tensors, 4));
    if (step == 3) FAILS(nibble_moe_replace_weights(layer, tensors, 3), TENSOR, "`down.scale` is missing");
    if (replay) CUDA(cuGraphLaunch, (void *, void *), replay, on.stream);
    else OK(nibble_moe_launch(layer, &call));
    EXPECT(misses(&call, expected[step]) == 0);
  }
  FAILS(nibble_moe_replace_experts(layer, 2, SIZE_MAX, NULL, 0), ARGUMENT, "local experts, 0..3");
}

static void a_listed_schedule_can_be_forced(const nibble_moe_module *layer) {
  nibble_moe_schedules *listed, *then;
  nibble_moe_module *forced;
  FAILS(nibble_moe_schedules_list(layer, T + 1, &listed), ARGUMENT, "schedules for 1 to 6");
  OK(nibble_moe_schedules_list(layer, T, &listed));
  size_t count = 0;
  while (nibble_moe_schedules_text(listed, count)) ++count;
  EXPECT(on.device == NIBBLE_MOE_DEVICE_CPU ? count == 0 : count > 1);
  FAILS(nibble_moe_with_schedule(layer, T, T, listed, count, &forced), ARGUMENT, "but the list has");
  if (count > 0) {
    OK(nibble_moe_with_schedule(layer, T, T, listed, count - 1, &forced));
    OK(nibble_moe_schedules_list(forced, T, &then));
    EXPECT(!strcmp(nibble_moe_schedules_text(then, 0), nibble_moe_schedules_text(listed, count - 1)));
    every_route_is_exact(forced);
    nibble_moe_schedules_free(then), nibble_moe_free(forced);
  }
  nibble_moe_schedules_free(listed);
}

static void a_rank_holds_some_experts(void) {
  nibble_moe_tensor tensors[4];
  nibble_moe_module *layer;
  nibble_moe_shape shape = SHAPE;
  shape.first_local_expert = shape.local_expert_count = 1;
  fill(tensors, A + 1, 1);
  OK(nibble_moe_create(DECLARED, "Experts", &shape, tensors, 4, &options, &layer));
  const nibble_moe_call call = call_of(layer);
  OK(nibble_moe_launch(layer, &call));
  EXPECT(misses(&call, (int[]){0, 2, 0}) == 0);
  nibble_moe_free(layer);
}

static void a_linear_is_exact(void) {
  nibble_moe_tensor tensors[4];
  nibble_moe_module *linear;
  fill(tensors, A, 1);
  for (int i = 0; i < 2; ++i) tensors[i].name += strlen("up."), ++tensors[i].shape, --tensors[i].ndim;
  OK(nibble_moe_create(DECLARED, "Head", &SHAPE, tensors, 2, &options, &linear));
  nibble_moe_call call = call_of(linear);
  out.shape = (size_t[]){T, I};
  FAILS(nibble_moe_launch(linear, &call), ARGUMENT, "is a linear, and takes no `ids`");
  call.ids = call.weights = NULL;
  OK(nibble_moe_launch(linear, &call));
  float results[T][I];
  host_read(on, results, out.data, sizeof results);
  int count = 0;
  for (int i = 0; i < T * I; ++i) count += results[i / I][i % I] != up(A[0], i / I, i % I);
  EXPECT(count == 0);
  nibble_moe_free(linear);
}

static void a_wrong_tensor_is_named(const nibble_moe_module *layer) {
  nibble_moe_call call;
#define REFUSED(change, kind, text) (call = call_of(layer), change, FAILS(nibble_moe_launch(layer, &call), kind, text))
  REFUSED(x.dtype = NIBBLE_MOE_DTYPE_F16, TENSOR, "`x` is F16 [6, 64], but must be BF16");
  REFUSED(x.dtype = 0, TENSOR, "`x` has the unknown `dtype` 0");
  REFUSED(x.row_stride = H + 1, TENSOR, "`x` has a row stride of 65");
  REFUSED(x.row_stride = 1, TENSOR, "`x`: the rows");
  REFUSED((x.shape = (size_t[]){T + 1, H}), ARGUMENT, "built for at most 6");
  REFUSED((x.shape = (size_t[]){SIZE_MAX, H}), TENSOR, "larger than any memory");
  REFUSED(out.ndim = 1, TENSOR, "`out` is F32 [6]");
  REFUSED(out.ndim = SIZE_MAX, TENSOR, "`out` has an `ndim` of");
  REFUSED(out.shape = NULL, TENSOR, "`out` has a null `shape`");
  REFUSED(out.data = x.data, TENSOR, "`out` overlaps `x`");
  REFUSED(ids.data = NULL, TENSOR, "`ids`: a I32 [6, 2] tensor has a null address");
  REFUSED(ids.device = NIBBLE_MOE_DEVICE_CUDA + 7, TENSOR, "`ids` is on cuda:7");
  REFUSED(shares.device = 0, TENSOR, "`weights` has the `device` 0");
  REFUSED(shares.size = 0, ARGUMENT, "the `size` of `weights` is 0");
  REFUSED(call.x = NULL, ARGUMENT, "`x` is null");
  REFUSED(call.weights = NULL, ARGUMENT, "takes either `ids` and `weights`");
  REFUSED((call.workspace = NULL, call.workspace_bytes = 1), TENSOR, "`workspace`");
  if (on.device == NIBBLE_MOE_DEVICE_CPU) return;
  REFUSED(x.device = NIBBLE_MOE_DEVICE_CPU, TENSOR, "`x` is on cpu");
  REFUSED(call.workspace_bytes = 0, TENSOR, "the workspace has 0 bytes");
}

static void a_later_header_works_unless_it_sets_a_new_field(const nibble_moe_module *layer) {
  struct { nibble_moe_tensor known; size_t later; } longer[4] = {0};
  nibble_moe_tensor tensors[4];
  fill(tensors, A, E);
  for (int i = 0; i < 4; ++i) longer[i].known = tensors[i], longer[i].known.size = sizeof *longer;
  OK(nibble_moe_replace_weights(layer, &longer->known, 4));
  longer[2].later = 1;
  FAILS(nibble_moe_replace_weights(layer, &longer->known, 4), UNSUPPORTED, "`tensors[2]` sets a field");
  tensors[3].size += 8;
  FAILS(nibble_moe_replace_weights(layer, tensors, 4), ARGUMENT, "the `size` of `tensors[3]` is");

  struct { nibble_moe_info known; size_t later, beyond; } info = {{.size = sizeof info.known + 8}, 1, 1};
  OK(nibble_moe_describe(layer, &info.known));
  EXPECT(info.later == 0 && info.beyond == 1 && info.known.size == sizeof info.known + 8);
  EXPECT(info.known.input_dtype == NIBBLE_MOE_DTYPE_BF16 && info.known.output_dtype == NIBBLE_MOE_DTYPE_F32);
  EXPECT(info.known.experts == E && info.known.top_k == K && info.known.max_tokens == T && !*info.known.warnings);
}

static void a_failed_build_gives_no_module(nibble_moe_module *module, const nibble_moe_tensor *tensors) {
  nibble_moe_options other = {.size = sizeof other};
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &module), ARGUMENT, "`device` 0");
  EXPECT(module == NULL);
  FAILS(nibble_moe_create("pub layer {", NULL, &SHAPE, tensors, 4, &options, &module), DECLARATION, "<string>:1");
  FAILS(nibble_moe_create(DECLARED, NULL, &SHAPE, tensors, 4, &options, &module), ARGUMENT, "Experts, Head");
  FAILS(nibble_moe_create(DECLARED, "Private", &SHAPE, tensors, 4, &options, &module), ARGUMENT, "a `pub layer`");
  FAILS(nibble_moe_create(DECLARED, "Experts", NULL, tensors, 4, &options, &module), ARGUMENT, "`shape` is null");
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, NULL, 4, &options, &module), ARGUMENT, "`tensors` is null");
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, SIZE_MAX, &options, &module), ARGUMENT, "limit");
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &options, NULL), ARGUMENT, "`module` is null");
  other = options, other.tuning = "absent.toml";
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &module), FILE, "absent.toml");
  other = options, other.device = NIBBLE_MOE_DEVICE_CUDA + 999;
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &module), DEVICE, "");
  FAILS(nibble_moe_launch(NULL, NULL), ARGUMENT, "`module` is null");
  nibble_moe_free(NULL), nibble_moe_bundle_free(NULL), nibble_moe_checkpoint_free(NULL);
}

static void activations_are_an_option(const nibble_moe_tensor *tensors) {
  nibble_moe_module *layer;
  nibble_moe_options other = options;
  other.activations = "fp3";
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &layer), ARGUMENT, "bf16, fp8, mxfp8 or nvfp4");
  other.activations = "nvfp4";
  FAILS(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &layer), TENSOR, "`down.input_scale`");
  other.activations = "mxfp8";
  OK(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &other, &layer));
  const nibble_moe_call call = call_of(layer);
  OK(nibble_moe_launch(layer, &call));
  // E4M3 rounds the few intermediate values that are odd and above 16, and leaves the rest.
  EXPECT(misses(&call, A) > 0 && misses(&call, A) < T * H);
  nibble_moe_free(layer);
}

static const char *fixture(const char *folder, const char *name) {
  static char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static void a_checkpoints_parts_load(const char *fixtures) {
  nibble_moe_checkpoint *model;
  nibble_moe_module *module;
  nibble_moe_info info = {.size = sizeof info};
  nibble_moe_options cpu = {sizeof cpu, .device = NIBBLE_MOE_DEVICE_CPU};
  FAILS(nibble_moe_checkpoint_open(fixture(fixtures, "absent"), &model), FILE, "absent");
  FAILS(nibble_moe_checkpoint_open_with_families(fixtures, "absent.moe", &model), DECLARATION, "absent.moe");
  OK(nibble_moe_checkpoint_open(fixture(fixtures, "ct_mxfp4_qwen3"), &model));
  EXPECT(!strcmp(nibble_moe_checkpoint_block(model, 0), "model.layers.0.mlp") && !nibble_moe_checkpoint_block(model, 1));

  nibble_moe_part part = {sizeof part, NIBBLE_MOE_KIND_LAYER, .expert_rank = 1, .expert_ranks = 2};
  OK(nibble_moe_load(model, &part, &cpu, &module));
  FAILS(nibble_moe_replace_experts(module, 0, 1, NULL, 0), ARGUMENT, "local experts, 2..4");
  nibble_moe_free(module);
  cpu.activations = "nvfp4";
  EXPECT(nibble_moe_load(model, &part, &cpu, &module) && strstr(nibble_moe_last_error(), "input"));
  cpu.activations = NULL, part.tensor_rank = 1;
  FAILS(nibble_moe_load(model, &part, &cpu, &module), ARGUMENT, "tensor-parallel rank 1 of 1");

  part = (nibble_moe_part){sizeof part, NIBBLE_MOE_KIND_LINEAR, .name = "model.layers.0.mlp.experts.0.up_proj"};
  OK(nibble_moe_load(model, &part, &cpu, &module));
  nibble_moe_checkpoint_free(model);
  OK(nibble_moe_describe(module, &info));
  EXPECT(info.input_width == 128 && info.output_width == 64 && info.max_tokens == 8192);
  nibble_moe_free(module);
}

static void a_bundle_is_read_from_any_address(const char *fixtures) {
  static char bytes[1 << 16];
  nibble_moe_bundle *bundle;
  FILE *file = fopen(fixture(fixtures, "v1.bundle"), "rb");
  if (!file) die("v1.bundle", "it is missing");
  const size_t length = fread(bytes + 1, 1, sizeof bytes - 1, file);
  fclose(file);
  OK(nibble_moe_bundle_from_bytes(bytes + 1, length, &bundle));
  nibble_moe_bundle_free(bundle);
  FAILS(nibble_moe_bundle_from_bytes(bytes + 1, length - 1, &bundle), FILE, "cut off");
  FAILS(nibble_moe_bundle_open(fixture(fixtures, "README.md"), &bundle), FILE, "not a bundle");
}

int main(int argc, char **argv) {
  if (argc < 2) die("usage", "contract FIXTURES [cuda]");
  on = host_start(options.device = argc > 2 ? NIBBLE_MOE_DEVICE_CUDA : NIBBLE_MOE_DEVICE_CPU);
  nibble_moe_tensor tensors[4];
  nibble_moe_module *layer;
  fill(tensors, A, E);
  OK(nibble_moe_create(DECLARED, "Experts", &SHAPE, tensors, 4, &options, &layer));

  every_route_is_exact(layer);
  a_listed_schedule_can_be_forced(layer);
  weights_are_replaced_in_place(layer);
  a_rank_holds_some_experts();
  a_linear_is_exact();
  a_wrong_tensor_is_named(layer);
  a_later_header_works_unless_it_sets_a_new_field(layer);
  a_failed_build_gives_no_module(layer, tensors);
  activations_are_an_option(tensors);
  a_checkpoints_parts_load(argv[1]);
  a_bundle_is_read_from_any_address(argv[1]);
  nibble_moe_free(layer);
  printf("nibble-moe %s: %d failures\n", nibble_moe_version(), failures);
  return failures > 0;
}
