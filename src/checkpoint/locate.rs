//! Finding the files of a checkpoint, from a file, an index or a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use jiter::serde::JiterDeserializer;
use serde::Deserialize;

use super::header::{self, LONGEST, PICKLE};
use crate::base::error::{Error, Result};

/// The names that transformers, diffusers and PEFT give to a model's main checkpoint.
const USUAL_NAMES: [&str; 3] = ["model", "diffusion_pytorch_model", "adapter_model"];

/// In a folder, a packed file has this after the name of its original. Other loaders would take it for
/// a checkpoint with no weights, and some would then go on with random ones.
const PACKED: &str = ".packed";

const INDEX: &str = ".safetensors.index.json";

/// Each file, with the tensors that an index says it has.
type Shards = BTreeMap<PathBuf, Vec<String>>;

pub(super) fn shards(path: &Path) -> Result<Shards> {
    if fs::metadata(path).map_err(Error::file(path))?.is_dir() {
        in_folder(path)
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        of_index(path)
    } else {
        Ok([(path.into(), Vec::new())].into())
    }
}

/// Fails if an index or a numbered series in `folder` lacks a shard.
pub(crate) fn require_all_shards(folder: &Path) -> Result<()> {
    let names = names_in(folder)?;
    for index in ending(&names, INDEX) {
        of_index(&folder.join(index))?;
    }
    let mut by_series = BTreeMap::<_, Vec<_>>::new();
    for file in ending(&names, ".safetensors") {
        let key = file
            .rsplit_once("-of-")
            .and_then(|halves| Some((halves.0.rsplit_once('-')?.0, halves.1)));
        by_series.entry(key).or_default().push(file);
    }
    let mut shards = by_series.values().filter_map(|files| series_of(files)).flatten();
    shards.try_for_each(|name| existing_shard(folder.join(name)).map(drop))
}

/// The names of a folder's files, in order. A packed file goes by the name of its original.
fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    let entries =
        fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect());
    let entries: Vec<_> = entries.map_err(Error::file(folder))?;
    // macOS leaves a file of this kind beside each file that it copies.
    let names =
        entries.iter().filter_map(|name| name.to_str()).filter(|name| !name.starts_with("._"));
    Ok(names.map(|name| without_ending(name, PACKED).unwrap_or(name).into()).collect())
}

fn ending<'a>(names: &'a BTreeSet<String>, end: &str) -> Vec<&'a str> {
    names.iter().map(String::as_str).filter(|name| without_ending(name, end).is_some()).collect()
}

fn in_folder(folder: &Path) -> Result<Shards> {
    let names = names_in(folder)?;
    let usual = USUAL_NAMES
        .iter()
        .flat_map(|stem| ["", ".index.json"].map(|end| format!("{stem}.safetensors{end}")));
    let present = |usual: String| names.iter().find(|name| name.eq_ignore_ascii_case(&usual));
    let usual: Vec<_> = usual.filter_map(present).map(String::as_str).collect();
    let (indices, files) = (ending(&names, INDEX), ending(&names, ".safetensors"));
    match (&usual[..], &indices[..], series_of(&files), &files[..]) {
        ([name, ..], ..) | ([], [name], ..) | ([], [], None, [name]) => {
            shards(&existing_shard(folder.join(name))?)
        }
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
            Err(
                match [".bin", ".pt", ".pth"].into_iter().flat_map(|end| ending(&names, end)).next()
                {
                    Some(name) => Error::bad_checkpoint(&folder.join(name), PICKLE),
                    None => Error::bad_checkpoint(folder, "has no safetensors file"),
                },
            )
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

/// The name without `end`, which it may have in capitals.
fn without_ending<'a>(name: &'a str, end: &str) -> Option<&'a str> {
    let (stem, own) = name.split_at_checked(name.len().checked_sub(end.len())?)?;
    own.eq_ignore_ascii_case(end).then_some(stem)
}

/// All the names of the series that `files` belong to, if the first has a name such as
/// `model-00001-of-00003.safetensors`. A series that is numbered from 0 ends at that last number or one
/// before it.
fn series_of(files: &[&str]) -> Option<Vec<String>> {
    let first = files.first()?;
    let (numbered, rest) = first.rsplit_once("-of-")?;
    let (stem, own) = numbered.rsplit_once('-')?;
    let last = without_ending(rest, ".safetensors")?.parse::<u16>().ok()?;
    let name = |number: u16| format!("{stem}-{number:0width$}-of-{rest}", width = own.len());
    let has = |number| files.contains(&&*name(number));
    let numbers = (0..=last).filter(|&number| match number {
        0 => has(0),
        _ => number < last || has(last) || !has(0),
    });
    let series: BTreeSet<_> = numbers.map(name).collect();
    files.iter().all(|&file| series.contains(file)).then(|| series.into_iter().collect())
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
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json);
    // Python writes `NaN`, which is not JSON, for a figure that it does not know.
    let mut parser = JiterDeserializer::new(json).with_allow_inf_nan();
    let index = Index::deserialize(&mut parser).and_then(|index| parser.finish().map(|()| index));
    let index = index.map_err(|error| {
        let cause = error.description(json);
        let otherwise = || format!("is not the index of a sharded checkpoint: {cause}");
        Error::bad_checkpoint(path, header::impostor(json).map_or_else(otherwise, Into::into))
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
        .all(|component| matches!(component, Component::Normal(_) | Component::CurDir))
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
    let exists = |path: &Path| path.try_exists().map_err(Error::file(path));
    let [lower, upper] = [PACKED.into(), PACKED.to_uppercase()].map(|end: String| {
        let mut packed = path.clone();
        packed.as_mut_os_string().push(end);
        packed
    });
    let packed = if exists(&upper)? { upper } else { lower };
    let problem = match (exists(&path)?, exists(&packed)?) {
        (true, false) => return Ok(path),
        (false, true) => return Ok(packed),
        (true, true) => "has a packed file of the same name beside it; delete one, or name one",
        (false, false) => "is a missing shard of the checkpoint; download it again",
    };
    Err(Error::bad_checkpoint(&path, problem))
}
