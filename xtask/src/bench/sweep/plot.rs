//! One picture for each provider: the time of a message against its size, by interface.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::Times;
use super::plan::{Game, IN_GUEST, NATIVE, RDMA_CORE, SIZES};
use crate::bench::median::median;

const FONT: (&str, u32) = ("sans-serif", 15);
/// They stay apart for the colour-blind.
const LINES: [(&str, RGBColor); 6] = [
    (RDMA_CORE, RGBColor(0x00, 0x00, 0x00)),
    ("raw", RGBColor(0x00, 0x72, 0xb2)),
    ("safe", RGBColor(0x00, 0x9e, 0x73)),
    ("async", RGBColor(0xd5, 0x5e, 0x00)),
    ("c", RGBColor(0xcc, 0x79, 0xa7)),
    ("tools", RGBColor(0xe6, 0x9f, 0x00)),
];

pub fn write_all(folder: &Path, times: &Times) -> Result<()> {
    for provider in NATIVE.into_iter().chain(IN_GUEST) {
        let Some((&(game, _), _)) = times.iter().find(|((game, _), _)| game.provider == provider)
        else {
            continue;
        };
        let file = folder.join(format!("sweep-{provider}.svg"));
        let page = SVGBackend::new(&file, (1200, 440)).into_drawing_area();
        page.fill(&WHITE)?;
        let emulated = if game.is_native() { "" } else { ", emulated" };
        let halves = [("echo", "a send, one way"), ("write", "each write of a stream")];
        for (half, (kind, title)) in page.split_evenly((1, 2)).iter().zip(halves) {
            let game = Game { kind, queue_pairs: 1, threads: 1, ..game };
            draw(half, &format!("{provider}{emulated}: {title}"), game, times)?;
        }
        page.present()?;
    }
    Ok(())
}

fn draw(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    game: Game,
    times: &Times,
) -> Result<()> {
    let points = |interface| {
        let time = move |size| times.get(&(Game { size, ..game }, interface));
        (0..SIZES.len()).filter_map(move |place| Some((place, median(time(SIZES[place])?))))
    };
    let all = || LINES.iter().flat_map(|(interface, _)| points(*interface)).map(|(_, nanos)| nanos);
    let (Some(least), Some(most)) = (all().reduce(f64::min), all().reduce(f64::max)) else {
        return Ok(());
    };
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT.0, 20))
        .margin(15)
        .margin_right(35)
        .x_label_area_size(30)
        .y_label_area_size(60)
        .build_cartesian_2d(0..SIZES.len() - 1, (least / 2.0..most * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(FONT)
        .x_label_formatter(&|place| in_units(SIZES[*place] as f64, ["B", "kB", "MB", "GB"]))
        .y_label_formatter(&|nanos| in_units(*nanos, ["ns", "µs", "ms", "s"]))
        .draw()?;
    for (interface, colour) in LINES.into_iter().filter(|(name, _)| points(name).count() > 0) {
        let pen = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(interface), pen))?
            .label(interface)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(FONT).background_style(WHITE);
    Ok(legend.draw()?)
}

fn in_units(value: f64, units: [&str; 4]) -> String {
    let step = ((value.max(1.0).log10() / 3.0 + 1e-9) as usize).min(units.len() - 1);
    format!("{:.0} {}", value / 1000_f64.powi(step as i32), units[step])
}
