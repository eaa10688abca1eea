//! Names as files write them.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

pub(super) const NOT_UTF8: &str = "is not UTF-8: give the file's --encoding, such as windows-1252";

/// A name without the spaces around it, and with accents composed, so that one typed on another system is the same.
pub fn tidy(name: &str) -> Cow<'_, str> {
    if name.is_ascii() { name.trim_ascii().into() } else { name.trim().nfc().collect::<String>().into() }
}

pub(super) fn read(cell: &[u8]) -> Result<Cow<'_, str>, String> {
    let not_utf8 = |_| format!("{} {NOT_UTF8}", shown(cell));
    str::from_utf8(cell).map(tidy).map_err(not_utf8)
}

/// What is left of a column's name when case and spacing do not count.
pub(super) fn header_key(name: &str) -> String {
    tidy(name).to_lowercase().replace('_', " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A quantity as a cell names it, with the usual units in their usual spelling: `KWH` must not be a series apart.
pub(super) fn quantity(cell: &[u8]) -> Result<String, String> {
    const UNITS: [&str; 9] = ["Wh", "kWh", "GWh", "W", "kW", "kvarh", "kVAh", "GJ", "m3"];
    let spell = |word: &str| {
        let plain: String = word.trim_end_matches('.').nfkc().collect();
        UNITS.into_iter().find(|unit| unit.eq_ignore_ascii_case(&plain)).unwrap_or(word).to_owned()
    };
    Ok(read(cell)?.split_whitespace().map(spell).collect::<Vec<_>>().join(" "))
}

/// A cell as a message quotes it.
pub(super) fn shown(cell: impl AsRef<[u8]>) -> String {
    const CHARACTERS: usize = 80;
    let text = String::from_utf8_lossy(cell.as_ref());
    let start: String = text.chars().take(CHARACTERS).collect();
    format!("`{start}{}`", if start.len() < text.len() { "…" } else { "" })
}
