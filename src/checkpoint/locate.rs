//! Finding the files of a checkpoint, from a file, an index or a folder.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::header::{self, LONGEST, PICKLE};
use crate::base::error::{Error, Result};

/// The names that transformers, diffusers and PEFT give to a model's main checkpoint.
const USUAL_NAMES: [&str; 3] = ["model", "diffusion_pytorch_model", "adapter_model"];

/// In a folder, a packed file has this after the name of its original. Other loaders would take it for
/// a checkpoint with no weights, and some would then go on with random ones.
const PACKED: &str = ".packed";

/// Each file, with the tensors that an index says it has.
type Shards = BTreeMap<PathBuf, Vec<String>>;

pub(super) fn shards(path: &Path) -> Result<Shards> {
    if fs::metadata(path).map_err(Error::file(path))?.is_dir() {
        in_folder(path)
    } else if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) {
        of_index(path)
    } else {
        Ok([(path.into(), Vec::new())].into())
    }
}

fn in_folder(folder: &Path) -> Result<Shards> {
    let entries = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
    let entries: Vec<_> = entries.map_err(Error::file(folder))?;
    let mut names: Vec<_> = entries.iter().filter_map(|it| it.to_str()).collect();
    for name in &mut names {
        *name = name.strip_suffix(PACKED).unwrap_or(name);
    }
    // macOS leaves a file of this kind beside each file that it copies.
    names.retain(|name| !name.starts_with("._"));
    names.sort_unstable();
    names.dedup();
    let ending =
        |end: &str| names.iter().copied().filter(|it| it.ends_with(end)).collect::<Vec<_>>();

    let usual = USUAL_NAMES
        .iter()
        .flat_map(|stem| ["", ".index.json"].map(|end| format!("{stem}.safetensors{end}")));
    let usual: Vec<_> = usual.filter(|name| names.contains(&&**name)).collect();
    let (indices, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
    let has_every_file =
        |series: &Vec<String>| files.iter().all(|&it| series.iter().any(|name| name == it));
    let series = files.first().and_then(|first| series_of(first)).filter(has_every_file);
    match (&usual[..], &indices[..], series, &files[..]) {
        ([name, ..], ..) => shards(&existing_shard(folder.join(name))?),
        ([], [name], ..) | ([], [], None, [name]) => shards(&existing_shard(folder.join(name))?),
        ([], [], Some(series), _) => {
            series.iter().map(|name| Ok((existing_shard(folder.join(name))?, Vec::new()))).collect()
        }
        ([], [], None, []) => {
            // The hub's cache keeps each revision of a model in a folder of its own.
            if let Ok(revision) = fs::read_to_string(folder.join("refs/main")) {
                return shards(&beside(
                    &folder.join("refs"),
                    &format!("snapshots/{}", revision.trim()),
                )?);
            }
            Err(match [".bin", ".pt", ".pth"].into_iter().flat_map(ending).next() {
                Some(name) => Error::bad_checkpoint(&folder.join(name), PICKLE),
                None => Error::bad_checkpoint(folder, "has no safetensors file"),
            })
        }
        _ => {
            let found = if indices.is_empty() { files } else { indices };
            Err(Error::bad_checkpoint(
                folder,
                format!("has several checkpoints; name one of {found:?}"),
            ))
        }
    }
}

/// All the names of the series that a name such as `model-00001-of-00003.safetensors` belongs to.
fn series_of(name: &str) -> Option<Vec<String>> {
    let (numbered, last) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, own) = numbered.rsplit_once('-')?;
    let (count, width) = (last.parse::<u16>().ok()?, own.len());
    Some((1..=count).map(|it| format!("{stem}-{it:0width$}-of-{last}.safetensors")).collect())
}

fn of_index(path: &Path) -> Result<Shards> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut json = Vec::new();
    super::file::open_regular(path)?
        .take(LONGEST)
        .read_to_end(&mut json)
        .map_err(Error::file(path))?;
    let index: Index = serde_json::from_slice(
        json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json),
    )
    .map_err(|error| {
        let otherwise = || format!("is not the index of a sharded checkpoint: {error}");
        Error::bad_checkpoint(path, header::impostor(&json).map_or_else(otherwise, Into::into))
    })?;
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (tensor, shard) in index.weight_map {
        by_name.entry(shard).or_default().push(tensor);
    }
    by_name
        .into_iter()
        .map(|(name, tensors)| Ok((existing_shard(beside(path, &name)?)?, tensors)))
        .collect()
}

/// The path of `name` in the folder of `path`. Links are not resolved, since in the hub's cache each
/// file is a link into one folder of blobs.
fn beside(path: &Path, name: &str) -> Result<PathBuf> {
    if !Path::new(name)
        .components()
        .all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
    {
        return Err(Error::bad_checkpoint(
            path,
            format!("names {name:?}, which is outside its folder"),
        ));
    }
    Ok(path.with_file_name(name))
}

/// The file at `path`, or its packed form.
fn existing_shard(path: PathBuf) -> Result<PathBuf> {
    let mut packed = path.clone();
    packed.as_mut_os_string().push(PACKED);
    let exists = |it: &Path| it.try_exists().map_err(Error::file(it));
    let problem = match (exists(&path)?, exists(&packed)?) {
        (true, false) => return Ok(path),
        (false, true) => return Ok(packed),
        (true, true) => "has a packed file of the same name beside it; delete one, or name one",
        (false, false) => "is a missing shard of the checkpoint; download it again",
    };
    Err(Error::bad_checkpoint(&path, problem))
}
