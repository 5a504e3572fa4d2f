//! A suite's results, as a table and as JSON.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::Serialize;

/// One comparison with a peer.
#[derive(Serialize)]
pub struct Row {
    name: String,
    ours: f64,
    peer: f64,
    unit: &'static str,
    /// Above 1, we are better.
    ratio: f64,
    /// The least ratio that is wanted.
    #[serde(skip)]
    target: Option<f64>,
    /// Which of several peers or settings this is.
    #[serde(skip)]
    peer_name: String,
}

impl Row {
    /// Compares two costs: less is better.
    pub fn cost(
        name: String,
        ours: f64,
        (peer_name, peer): (&str, f64),
        unit: &'static str,
    ) -> Self {
        let peer_name = peer_name.to_owned();
        Self { name, ours, peer, unit, ratio: peer / ours, target: None, peer_name }
    }

    /// Replaces the ratio of the two figures, for rates and for figures that were paired.
    pub fn with_ratio(self, ratio: f64) -> Self {
        Self { ratio, ..self }
    }

    pub fn with_target(self, target: Option<f64>) -> Self {
        Self { target, ..self }
    }

    fn meets_target(&self) -> bool {
        self.target.is_none_or(|target| self.ratio >= target)
    }
}

pub struct Report(pub Vec<Row>);

impl Report {
    /// Prints the table, and writes `NAME.json` in `folder`.
    pub fn publish(&self, folder: &Path, name: &str) -> Result<()> {
        let file = folder.join(format!("{name}.json"));
        fs::write(&file, serde_json::to_string_pretty(&self.0)? + "\n")
            .with_context(|| format!("cannot write {file:?}"))?;
        println!("\n{self}Written to {}", file.display());
        Ok(())
    }

    pub fn meets_targets(&self) -> bool {
        self.0.iter().all(Row::meets_target)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|row| row.name.len()).max().unwrap_or(0);
        let mut line = |[name, ours, peer, unit, ratio, target, peer_name]: [&str; 7]| {
            let figures = format!("{ours:>9} {peer:>9}  {unit:<12} {ratio:>6}");
            writeln!(f, "{name:<width$} {figures}  {target:<12} {peer_name}")
        };
        line(["name", "ours", "peer", "unit", "ratio", "target", "the peer is"])?;
        for row in &self.0 {
            let verdict = if row.meets_target() { "met" } else { "MISSED" };
            let target =
                row.target.map_or_else(String::new, |least| format!("{least:.1} {verdict}"));
            let [ours, peer] = [row.ours, row.peer].map(|figure| format!("{figure:.1}"));
            let ratio = format!("{:.2}", row.ratio);
            line([&row.name, &ours, &peer, row.unit, &ratio, &target, &row.peer_name])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn report(ours: f64) -> Report {
        Report(vec![Row::cost("a/b".into(), ours, ("c", 100.0), "ns").with_target(Some(4.0))])
    }

    #[test]
    fn a_lower_cost_gives_a_ratio_above_one() {
        let expected =
            json!([{"name": "a/b", "ours": 25.0, "peer": 100.0, "unit": "ns", "ratio": 4.0}]);
        assert_eq!(serde_json::to_value(report(25.0).0).unwrap(), expected);
    }

    #[test]
    fn a_target_is_judged_before_rounding() {
        assert!(report(25.0).meets_targets());
        assert!(report(25.0).to_string().contains("4.0 met"));
        assert!(!report(25.01).meets_targets());
        assert!(report(25.01).to_string().contains("4.0 MISSED"));
    }
}
