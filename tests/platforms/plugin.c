// XLA's CPU plugin, with the one function added that TorchTPU's compiler asks for and the plugin lacks.
#include <dlfcn.h>

#include "pjrt_c_api.h"

enum { MOST_OUTPUTS = 1 << 14 };
static const char *names[MOST_OUTPUTS];
static size_t lengths[MOST_OUTPUTS];
static PJRT_Api mended;

static PJRT_Error *every_output_is_on_the_device(PJRT_Executable_OutputMemoryKinds_Args *question) {
  PJRT_Executable_NumOutputs_Args count = {0};
  count.struct_size = PJRT_Executable_NumOutputs_Args_STRUCT_SIZE;
  count.executable = question->executable;
  PJRT_Error *error = mended.PJRT_Executable_NumOutputs(&count);
  question->num_outputs = count.num_outputs;
  question->memory_kinds = names;
  question->memory_kind_sizes = lengths;
  return error;
}

const PJRT_Api *GetPjrtApi(void) {
  const PJRT_Api *(*original)(void) = dlsym(dlopen(ORIGINAL, RTLD_NOW), "GetPjrtApi");
  mended = *original();
  mended.PJRT_Executable_OutputMemoryKinds = every_output_is_on_the_device;
  for (int output = 0; output < MOST_OUTPUTS; output++) {
    names[output] = "device";
    lengths[output] = sizeof "device" - 1;
  }
  return &mended;
}
