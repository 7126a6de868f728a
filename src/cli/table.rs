//! Text for people.

use crate::logging::Escaped;

/// Aligned columns, or nothing if there are no rows.
pub(super) fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    align(&heads, &mut rows.into_iter().map(Vec::from))
}

/// Separate from the generic `table`, so that the binary has one copy of it.
fn align(heads: &[&str], rows: &mut dyn Iterator<Item = Vec<String>>) -> String {
    let escaped = rows.map(|row| row.iter().map(|cell| Escaped(cell).to_string()).collect());
    let heads = Vec::from_iter(heads.iter().map(ToString::to_string));
    let rows: Vec<_> = [heads].into_iter().chain(escaped).collect();
    if rows.len() == 1 {
        return String::new();
    }
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &[String]| {
        row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// The parts that have text, with blank lines between them.
pub(super) fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub(super) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats an age in one unit, as kubectl does.
pub(super) fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

pub(super) fn latency(milliseconds: f64) -> String {
    match milliseconds {
        ..9.995 => format!("{milliseconds:.2}ms"),
        _ => format!("{milliseconds:.0}ms"),
    }
}

pub(super) fn share(part: u64, whole: u64) -> String {
    (part * 100).checked_div(whole).map_or("-".into(), |percent| format!("{percent}%"))
}
