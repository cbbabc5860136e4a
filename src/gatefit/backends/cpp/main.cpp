// Checks the emulator against vectors.txt, whose outputs come from gatefit's predict.
#include "@NAME@.hpp"

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>

namespace {

// A count, and then so many numbers.
std::vector<double> read_numbers(std::istream& file) {
  std::size_t count = 0;
  std::vector<double> numbers;
  file >> count;
  for (std::string word; numbers.size() < count && file >> word;) numbers.push_back(std::strtod(word.c_str(), nullptr));
  if (!file) throw std::runtime_error("the file is cut short or damaged");
  return numbers;
}

template <class Emulator>
std::size_t check(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) throw std::runtime_error("cannot read the file");
  if (line.rfind(std::string("gatefit vectors, format 1, for design ") + Emulator::hash, 0) != 0)
    throw std::runtime_error("these are not the vectors of this design");
  Emulator emulator;
  std::size_t events = 0;
  for (std::string word; file >> word;) {
    if (word == "end") return events;
    if (word == "reset") {
      emulator.reset();
    } else if (word == "weights") {
      const std::vector<double> words = read_numbers(file);
      if constexpr (Emulator::weight_count > 0) emulator.load_weights({words.begin(), words.end()});
    } else if (word == "event") {
      std::vector<std::vector<double>> inputs(Emulator::input_sizes.size()), wanted(Emulator::output_sizes.size());
      for (auto& tensor : inputs) tensor = read_numbers(file);
      for (auto& tensor : wanted) tensor = read_numbers(file);
      if (emulator.predict(inputs) != wanted) throw std::runtime_error("event " + std::to_string(events) + " differs");
      ++events;
    } else {
      break;
    }
  }
  throw std::runtime_error("the file is cut short or damaged");
}

}  // namespace

int main(int count, char** arguments) {
  const std::string path = count > 1 ? arguments[1] : "vectors.txt";
  try {
    std::cout << check<gatefit_@NAME@::Emulator>(path) << " events match on every bit.\n";
  } catch (const std::exception& error) {
    std::cerr << path << ": " << error.what() << ".\n";
    return 1;
  }
}
