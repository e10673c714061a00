/// The steps of a load, for the Python package, which fills modules between them.
#pragma once

#include <tms/tms.h>

#include <cstdint>

namespace tms {

/// The tensors of a checkpoint, which are paused until the next resume of `tag`.
NamedTensors place_checkpoint(std::string_view path, std::string_view tag,
                              std::optional<c10::Device> device);

/// What becomes of a tensor that no file has.
enum class Others : std::uint8_t {
  Stay,    ///< It is left where it is.
  Copied,  ///< It gets memory in the tag.
  Stored,  ///< It is paused, with its contents in a backup.
};

/// Moves tensors into `tag` and onto `device`. Those that are mapped from a safetensors file and
/// are unchanged get that file as their backup, and are paused until the next resume of `tag`.
void move_loaded(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, c10::Device device,
                 Others others);

/// Gives each of `targets` the bytes of its source, all or none. All of them are paused in `tag`,
/// and each pair is laid out alike and densely. With `preloads` it also does the work of the tag's
/// next resume, except for the sources.
Pending overwrite_async(std::string_view tag, c10::ArrayRef<at::Tensor> sources,
                        c10::ArrayRef<at::Tensor> targets, bool preloads);

}  // namespace tms
