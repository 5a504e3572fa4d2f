//! `--plot`: the figures against the size, as SVG.

use super::axis::Axis;
use super::report::{Figures, Row};
use anyhow::{Context, Result};
use plotters::prelude::*;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x33, 0x33, 0x33);
const GRID: RGBColor = RGBColor(0xe2, 0xe2, 0xe2);
/// They stay apart for the colour-blind.
const COLOURS: [RGBColor; 3] =
    [RGBColor(0x00, 0x72, 0xb2), RGBColor(0x00, 0x9e, 0x73), RGBColor(0xd5, 0x5e, 0x00)];

/// Parses the option.
pub fn svg_path(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is_svg = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
    if is_svg { Ok(path) } else { Err("a plot is SVG, so the name must end in .svg") }
}

/// Fails before the run if the plot would after it. It leaves the folder as it was.
pub fn check_writable(path: &Path) -> Result<()> {
    let is_new = path.symlink_metadata().is_err();
    File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    if is_new {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Draws `rows`, of which there is at least one.
pub fn write(path: &Path, title: &str, rows: &[Row]) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, title, rows)?;
    fs::write(path, svg).with_context(|| unwritable(path))
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {path:?} (--plot)")
}

/// A row's value on each line.
fn values(row: &Row) -> Vec<f64> {
    match row.figures {
        Figures::Latency { latency_ns_mean, latency_ns_p50, latency_ns_p99 } => {
            vec![latency_ns_mean, latency_ns_p50, latency_ns_p99]
        }
        Figures::Rate { bytes_per_s, .. } => vec![bytes_per_s],
    }
}

fn draw(svg: &mut String, title: &str, rows: &[Row]) -> Result<()> {
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|row| row.size);
    let all: Vec<_> = rows.iter().flat_map(|row| values(row)).collect();
    let x = Axis::sizes(&rows.iter().map(|row| row.size as u64).collect::<Vec<_>>());
    let (y, names) = match rows[0].figures {
        Figures::Latency { .. } => (Axis::latencies(&all), &["mean", "p50", "p99"][..]),
        Figures::Rate { .. } => (Axis::rates(&all), &["rate"][..]),
    };

    let page = SVGBackend::with_string(svg, (900, 540)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(title, (FONT, 24, &INK))
        .margin(20)
        .margin_right(40)
        .x_label_area_size(55)
        .y_label_area_size(80)
        .build_cartesian_2d(x.clone(), y.clone())?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .light_line_style(GRID)
        .axis_style(INK)
        .label_style((FONT, 16, &INK))
        .axis_desc_style((FONT, 18, &INK))
        .x_desc(&x.title)
        .y_desc(&y.title)
        .x_label_formatter(&|at| x.label(*at))
        .y_label_formatter(&|at| y.label(*at))
        .draw()?;
    for (line, (name, colour)) in names.iter().zip(COLOURS).enumerate() {
        let points = rows.iter().map(|row| (x.place(row.size as f64), y.place(values(row)[line])));
        let pen = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, pen).point_size(3))?
            .label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    if names.len() > 1 {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 16, &INK))
            .background_style(WHITE.mix(0.9))
            .draw()?;
    }
    Ok(page.present()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_stays_text_and_an_empty_message_has_a_place() {
        let figures = Figures::Rate { messages_per_s: 1.0, bytes_per_s: 0.0 };
        let mut svg = String::new();
        draw(&mut svg, "<b>&", &[Row { size: 0, iterations: 1, figures }]).unwrap();
        assert!(svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>"), "{svg}");
        assert!(svg.contains("\n0 B\n") && svg.matches("<circle").count() == 1, "{svg}");
    }
}
