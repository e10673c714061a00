//! Which parts of a weight an op reads, and which of those a cache has.
//!
//! A weight is cut into *lines*, and its cache has *slots* that hold one line each, as it is stored.
//! `rows.cu` makes the same choices on a GPU, so that the host need not wait for an op's indices.

use bytemuck::{Pod, Zeroable};

use super::Task;

/// The most lines that one weight has.
pub const MAX_LINES: usize = 2048;

/// Stands for no line, or for no slot.
pub const NONE: u32 = u32::MAX;

/// How an op names the rows that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Picks {
    /// It reads the first row, and has no indices.
    First,
    /// The indices are `count` row numbers of 32 bits. A negative one counts from the end.
    Int32,
    /// The same, of 64 bits.
    Int64,
    /// The indices are each row's end among `count` inputs, in 32 bits. A row with no inputs is not read.
    Offsets,
}

/// The bytes of a weight that one op reads.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Selection {
    /// The offset of the first row into the weight.
    pub start: u64,
    /// The distance from one row to the next.
    pub stride: u64,
    /// The bytes of one row, which are at least one.
    pub len: u64,
    /// The address of the indices, on the weight's device.
    pub indices: u64,
    /// As [`Picks`] says.
    pub count: u64,
    /// The number of rows. An index beyond them is ignored, and is left to the op to refuse.
    pub rows: u32,
    /// What the indices are.
    pub picks: Picks,
}

impl Selection {
    /// The bytes that the indices take.
    pub(crate) fn len_of_indices(&self) -> usize {
        match self.picks {
            Picks::First => 0,
            Picks::Int32 => 4 * self.count as usize,
            Picks::Int64 => 8 * self.count as usize,
            Picks::Offsets => 4 * self.rows as usize,
        }
    }

    /// The rows that are read, given a copy of the indices.
    fn picked(&self, indices: &[u8]) -> Vec<u64> {
        let narrow =
            || indices.as_chunks().0.iter().map(|&bytes| i64::from(i32::from_ne_bytes(bytes)));
        let numbers = match self.picks {
            Picks::First => vec![0],
            Picks::Int32 => narrow().collect(),
            Picks::Int64 => indices.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect(),
            Picks::Offsets => {
                let groups = (0..).zip([0].into_iter().chain(narrow()).zip(narrow()));
                groups.filter(|(_, (start, end))| start != end).map(|(row, _)| row).collect()
            }
        };
        let rows = i64::from(self.rows);
        let valid = numbers.into_iter().filter(|number| (-rows..rows).contains(number));
        valid.map(|number| number.rem_euclid(rows).cast_unsigned()).collect()
    }
}

/// How a weight is cut. The byte at `offset` is in line `(offset + phase) / len`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Lines {
    pub len: u64,
    pub phase: u32,
    pub count: u32,
}

impl Lines {
    fn at(self, offset: u64) -> u64 {
        (offset + u64::from(self.phase)) / self.len
    }

    /// The most lines that `selection` touches, whatever its indices are.
    pub fn most_in(self, selection: &Selection) -> u32 {
        let Selection { start, stride, len, count, .. } = *selection;
        let each = if stride.is_multiple_of(self.len) {
            self.at(start + len - 1) - self.at(start) + 1
        } else {
            len / self.len + 2
        };
        count.saturating_mul(each).min(self.count.into()) as u32
    }

    /// Whether `selection` touches each line, given a copy of its indices.
    pub fn wanted(self, selection: &Selection, indices: &[u8]) -> Vec<bool> {
        let mut wanted = vec![false; self.count as usize];
        for row in selection.picked(indices) {
            let start = selection.start + row * selection.stride;
            wanted[self.at(start) as usize..=self.at(start + selection.len - 1) as usize]
                .fill(true);
        }
        wanted
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Slot {
    /// The [clock](Counters::clock) at the line's last use.
    pub used_at: u64,
    /// It is [`NONE`] if the slot is empty.
    pub line: u64,
}

/// What to do for one line that an op reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Step {
    pub line: u32,
    /// It is [`NONE`] if no slot can be given up.
    pub slot: u32,
    /// Non-zero if the line is not in the cache yet.
    pub is_miss: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Counters {
    /// The number of steps so far. A step is one op, or a run of slices in ascending order.
    pub clock: u64,
    /// Where the last op's slice starts, or the largest value if it had indices.
    pub last_slice: u64,
    pub hits: u64,
    pub misses: u64,
    /// The stored bytes of the misses.
    pub copied: u64,
}

/// One record of a line. Each line has the same number of these, and the spare ones have no bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LineRecord {
    /// Its `chunk` is an offset into the weight. A raw record has no code, but has a `packed_len`.
    pub task: Task,
    /// The record's place in a slot.
    pub start: u32,
    pub end: u32,
}

/// The argument of the kernels that bring the selected lines of a weight to `to`. The addresses from
/// `counters` to `records` are those of arrays in pinned memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowLoad {
    pub(crate) selection: Selection,
    pub(crate) lines: Lines,
    pub(crate) counters: u64,
    pub(crate) slots: u64,
    pub(crate) steps: u64,
    pub(crate) records: u64,
    /// The memory of the slots.
    pub(crate) cache: u64,
    pub(crate) to: u64,
    pub(crate) slot_len: u32,
    pub(crate) slot_count: u32,
    pub(crate) most_steps: u32,
    pub(crate) records_per_line: u32,
}

/// Gives each wanted line that the cache lacks the slot that has been unused for longest.
///
/// A loop over experts reads one slice for each op. A slice spares the lines that its step has used, and the
/// later ones that the last step used. Otherwise each miss would evict a line that is about to be wanted.
pub(crate) fn choose_slots(
    selection: &Selection,
    wanted: &[bool],
    slots: &mut [Slot],
    counters: &mut Counters,
) -> Vec<Step> {
    let is_slice = selection.picks == Picks::First;
    counters.clock += u64::from(!is_slice || selection.start <= counters.last_slice);
    counters.last_slice = if is_slice { selection.start } else { u64::MAX };
    let (now, first) = (counters.clock, wanted.iter().take_while(|&&is_wanted| !is_wanted).count());
    let (mut slot_of, mut victims) = (vec![None; wanted.len()], Vec::new());
    for (index, slot) in slots.iter().enumerate() {
        let is_ahead = is_slice && slot.line > first as u64 && slot.used_at + 1 == now;
        match wanted.get(slot.line as usize) {
            Some(true) => slot_of[slot.line as usize] = Some(index),
            _ if is_ahead || slot.used_at == now => {}
            _ => victims.push(index),
        }
    }
    victims.sort_by_key(|&index| slots[index].used_at);
    let mut victims = victims.into_iter();
    let step = |line: usize| {
        let slot = slot_of[line].or_else(|| victims.next());
        slot.inspect(|&index| slots[index] = Slot { used_at: now, line: line as u64 });
        let (slot, is_miss) = (slot.map_or(NONE, |index| index as u32), slot_of[line].is_none());
        Step { line: line as u32, slot, is_miss: is_miss.into() }
    };
    (0..wanted.len()).filter(|&line| wanted[line]).map(step).collect()
}
