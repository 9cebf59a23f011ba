// Calls one handler without XLA, so that it can run under an emulator or a sanitizer. Each buffer
// is an allocation of its exact size, where XLA's arenas would hide an overrun.
//
//   runner        prints the targets
//   runner OP     reads items from stdin, and writes the results' bytes to stdout
//
// An item is a line "KIND NAME DTYPE BYTES RANK DIMS..." and then its bytes; results send none.
// Attributes come sorted by name.
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler bitfold_matmul, bitfold_lookup, bitfold_attention,
    bitfold_paged_attention, bitfold_nearest, bitfold_depthwise, bitfold_norm, bitfold_delta_rule,
    bitfold_trellis, bitfold_sample, bitfold_route, bitfold_sum_rows;
extern "C" const char* bitfold_targets();

namespace {

struct Item {
  std::string kind, name;
  std::vector<int64_t> dims;
  std::vector<char> bytes;
  XLA_FFI_Buffer buffer;
  XLA_FFI_Scalar scalar;
  XLA_FFI_Array array;
  XLA_FFI_ByteSpan text, label;
};

bool Read(Item& item) {
  int dtype;
  size_t size, rank;
  if (!(std::cin >> item.kind >> item.name >> dtype >> size >> rank)) return false;
  item.dims.resize(rank);
  for (int64_t& dim : item.dims) std::cin >> dim;
  std::cin.ignore();
  item.bytes.resize(size, 0x7f);
  if (item.kind != "result") std::cin.read(item.bytes.data(), size);

  const auto type = XLA_FFI_DataType(dtype);
  char* data = item.bytes.data();
  item.buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, type, data, int64_t(rank), item.dims.data()};
  item.scalar = {type, data};
  item.array = {type, rank ? size_t(item.dims[0]) : 0, data};
  item.text = {data, size};
  item.label = {item.name.data(), item.name.size()};
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 1) return !(std::cout << bitfold_targets());
  std::ios::sync_with_stdio(false);

  std::deque<Item> items;
  std::vector<void*> args, rets, attrs;
  std::vector<XLA_FFI_AttrType> attr_types;
  std::vector<XLA_FFI_ByteSpan*> names;
  while (Read(items.emplace_back())) {
    Item& item = items.back();
    const auto attribute = [&](XLA_FFI_AttrType type, void* value) {
      attr_types.push_back(type), attrs.push_back(value), names.push_back(&item.label);
    };
    if (item.kind == "operand") args.push_back(&item.buffer);
    if (item.kind == "result") rets.push_back(&item.buffer);
    if (item.kind == "scalar") attribute(XLA_FFI_AttrType_SCALAR, &item.scalar);
    if (item.kind == "array") attribute(XLA_FFI_AttrType_ARRAY, &item.array);
    if (item.kind == "string") attribute(XLA_FFI_AttrType_STRING, &item.text);
  }
  std::vector arg_types(args.size(), XLA_FFI_ArgType_BUFFER);
  std::vector ret_types(rets.size(), XLA_FFI_RetType_BUFFER);

  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) -> XLA_FFI_Error* {
    std::cerr << error->message << std::endl;
    std::_Exit(1);
  };
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(args.size()), arg_types.data(),
                args.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(rets.size()), ret_types.data(),
                rets.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr,      int64_t(attrs.size()),
                 attr_types.data(),         names.data(), attrs.data()};

  const std::map<std::string, XLA_FFI_Handler*> handlers = {
      {"matmul", bitfold_matmul},       {"lookup", bitfold_lookup},
      {"attention", bitfold_attention}, {"paged_attention", bitfold_paged_attention},
      {"nearest", bitfold_nearest},     {"depthwise", bitfold_depthwise},
      {"norm", bitfold_norm},           {"delta_rule", bitfold_delta_rule},
      {"trellis", bitfold_trellis},     {"sample", bitfold_sample},
      {"route", bitfold_route},         {"sum_rows", bitfold_sum_rows}};
  handlers.at(argv[1])(&frame);
  for (const Item& item : items) {
    if (item.kind == "result") std::cout.write(item.bytes.data(), item.bytes.size());
  }
}
