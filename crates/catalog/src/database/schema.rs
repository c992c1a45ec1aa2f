//! The numbered migrations, which are written once for both databases.
//!
//! Columns are `TEXT`, `BIGINT` or `BOOLEAN`. What follows `-- postgres: ` is run there alone. A
//! catalog records the checksum of each migration that it has had, so never edit a released one.

use sha2::{Digest, Sha256};

use crate::error::OpenError;

/// Migration `n` takes the schema from version `n - 1` to version `n`.
const MIGRATIONS: [&str; 3] = [
    include_str!("../../migrations/0001_initial.sql"),
    include_str!("../../migrations/0002_faults_and_quotas.sql"),
    include_str!("../../migrations/0003_checksums.sql"),
];
pub(super) const VERSION: usize = MIGRATIONS.len();
/// The first version in which [`READ_CHECKSUMS`] can be run.
pub(super) const HAS_CHECKSUMS: u32 = 3;
pub(super) const READ_CHECKSUMS: &str = "SELECT checksum FROM migrations ORDER BY version";

/// Comments and layout do not count, so they can be improved.
fn checksum(migration: &str) -> String {
    let migration = migration.replace("-- postgres: ", "POSTGRES ");
    let code = migration.lines().flat_map(|line| line.split("--").next());
    hex::encode(Sha256::digest(Vec::from_iter(code.flat_map(str::split_whitespace)).join(" ")))
}

/// The statements that take a catalog from version `found` to [`VERSION`], or `None` if it has that
/// version. `recorded` are its checksums, and `place` names it in an error.
pub(super) fn upgrade(
    found: u32,
    recorded: &[String],
    place: &str,
) -> Result<Option<String>, OpenError> {
    let (checksums, place) = (MIGRATIONS.map(checksum), place.to_owned());
    let Some(pending) = MIGRATIONS.get(found as usize..) else {
        return Err(OpenError::TooNew { place, found, known: VERSION });
    };
    if let Some(at) = recorded.iter().zip(&checksums).position(|(had, own)| had != own) {
        return Err(OpenError::OtherMigration { place, version: at + 1 });
    }
    let unrecorded = (1..).zip(checksums).skip(recorded.len());
    let inserts =
        unrecorded.map(|(n, sum)| format!("INSERT INTO migrations VALUES ({n}, '{sum}');"));
    Ok((!pending.is_empty()).then(|| pending.concat() + &String::from_iter(inserts)))
}

/// Text is compared byte by byte, as in SQLite, whatever the server's locale.
pub(super) fn for_postgres(statements: &str) -> String {
    statements.replace("-- postgres: ", "").replace(" TEXT", " TEXT COLLATE \"C\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_migration_is_as_it_was() {
        assert_eq!(
            checksum(MIGRATIONS[0]),
            "5bf3adec1f15a5eb623acae498f7ebcda87c85fddf95fa63a3d9e43838207ef7"
        );
    }
}
