//! Latency against percentile, on axes that give the tail as much room as the middle.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::prelude::*;

use crate::measure::Measure;

/// The slowest sample is at 100%, which such an axis can't hold, so it stands at the right edge.
fn nines(percent: f64, edge: f64) -> f64 {
    (2.0 - (100.0 - percent).log10()).min(edge)
}

pub fn draw(measures: &[Measure], file: &Path) -> Result<()> {
    let points = || measures.iter().flat_map(|one| &one.distribution);
    ensure!(points().count() > 0, "this suite has no latencies to plot");
    let inner = points().filter(|(percent, _)| *percent < 100.0);
    let edge = inner.map(|&(percent, _)| nines(percent, f64::MAX)).fold(1.0, f64::max).ceil();
    let (least, most) =
        points().fold((f64::MAX, 0.0), |(least, most), &(_, ms)| (ms.min(least), ms.max(most)));

    let page = SVGBackend::new(file, (960, 540)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .margin(24)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..edge, (least / 1.5..most * 4.0).log_scale())?;
    chart
        .configure_mesh()
        .x_desc("percentile")
        .y_desc("ms")
        .max_light_lines(1)
        .x_label_formatter(&|nines| format!("{:.2}", 100.0 - 10_f64.powf(2.0 - nines)))
        .draw()?;
    for (number, one) in measures.iter().filter(|one| !one.distribution.is_empty()).enumerate() {
        let pen = Palette99::pick(number).stroke_width(2);
        let line = one.distribution.iter().map(|&(percent, ms)| (nines(percent, edge), ms));
        chart
            .draw_series(LineSeries::new(line, pen))?
            .label(one.measure.trim_end_matches("/max_ms"))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8)).draw()?;
    Ok(page.present()?)
}
