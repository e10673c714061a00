//! Reading a trace, and saying what is wrong with a file that is not one.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::{Event, FORMAT, Header, Line, VERSION};
use crate::base::error::{Error, MISUSE, Result};

/// What to make of a trace that stops short, as that of a killed process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An error.
    Required,
    /// As much as there is.
    Optional,
}

/// The events of each trace in the file, without their [`Event::End`]. A file has several traces
/// if they have been joined one after another.
pub(crate) fn read(path: &Path, ending: Ending) -> Result<Vec<Vec<Line>>> {
    let refuse = |reason: &str| Error::InvalidArgument(format!("{} {reason}", path.display()));
    let check_version = |Header { version, .. }| match version {
        VERSION => Ok(()),
        _ => Err(refuse(&format!("is a version {version} trace, and this tms reads {VERSION}"))),
    };
    let check_ending = |lines: &[Line], has_ended: bool| match ending {
        Ending::Required if !has_ended => Err(refuse(&format!(
            "is truncated after {} events; pass --partial to use those",
            lines.len()
        ))),
        _ => Ok(()),
    };

    let mut file = BufReader::new(File::open(path).map_err(Error::trace(path))?);
    let mut text = Vec::new();
    // A foreign file may have no line ends at all.
    file.by_ref().take(4096).read_until(b'\n', &mut text).map_err(Error::trace(path))?;
    check_version(header(&text).ok_or_else(|| refuse("is not a tms trace"))?)?;

    let (mut traces, mut lines, mut has_ended) = (Vec::new(), Vec::new(), false);
    for number in 2.. {
        text.clear();
        if file.read_until(b'\n', &mut text).map_err(Error::trace(path))? == 0 {
            break;
        }
        // The next trace's header shares a line with whatever had no line end before it.
        let (event, next) = text.split_at(header_position(&text).unwrap_or(text.len()));
        match serde_json::from_slice::<Line>(event) {
            _ if event.trim_ascii().is_empty() => {}
            _ if has_ended => {
                let path = path.display();
                tracing::warn!(target: MISUSE, "{path} is read up to line {number}, which is in no trace");
                break;
            }
            Ok(line) if line.event == Event::End => has_ended = true,
            Ok(line) => lines.push(line),
            Err(_) if !event.ends_with(b"\n") => {}
            Err(error) => return Err(refuse(&format!("is damaged at line {number}: {error}"))),
        }
        if let Some(next) = header(next) {
            check_version(next)?;
            check_ending(&lines, std::mem::take(&mut has_ended))?;
            traces.push(std::mem::take(&mut lines));
        }
    }
    check_ending(&lines, has_ended)?;
    traces.push(lines);
    Ok(traces)
}

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

fn header(text: &[u8]) -> Option<Header> {
    let header = serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)).ok();
    header.filter(|header: &Header| header.format == FORMAT)
}

/// Where the header begins that `line` ends with, if it ends with one.
fn header_position(line: &[u8]) -> Option<usize> {
    let brace = line.iter().rposition(|&byte| byte == b'{')?;
    let start = line[..brace].strip_suffix(BYTE_ORDER_MARK).map_or(brace, <[u8]>::len);
    header(&line[start..]).map(|_| start)
}
