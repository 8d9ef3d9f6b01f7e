// Continues a prompt of token ids greedily, with a package from export_package.py. It needs only libtorch.
//
//   TORCH=$(python -c "import torch; print(torch.__path__[0])")
//   LINK="-L$TORCH/lib -Wl,-rpath,$TORCH/lib,--no-as-needed -ltorch -ltorch_cpu -lc10"
//   g++ -std=c++20 -O1 examples/generate.cpp -o generate -I$TORCH/include $LINK
//   ./generate smol.pt2 16 504 3575 282 4649 314

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: generate PACKAGE NEW_TOKENS TOKEN...\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::vector<int64_t> tokens;
  for (int at = 3; at < argc; ++at) {
    tokens.push_back(std::stoll(argv[at]));
  }
  const int64_t length = std::ssize(tokens) + std::stoll(argv[2]);
  if (const int64_t context = std::stoll(model.get_metadata().at("context")); length > context) {
    throw std::length_error("the package's cache holds " + std::to_string(context) + " tokens");
  }
  for (int64_t position = 0; position + 1 < length; ++position) {
    at::Tensor logits = model.run({at::full({1, 1}, tokens[position], at::kLong), at::full({1}, position, at::kLong)})[0];
    if (position + 1 == std::ssize(tokens)) {
      tokens.push_back(logits.argmax().item<int64_t>());
      std::cout << tokens.back() << ' ' << std::flush;
    }
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
