//! Results against message size, on logarithmic axes, as SVG.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use plotters::prelude::*;

use crate::failure::{Failure, Result};
use crate::text;

const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
];

/// Collects points, and draws them if a file was asked for.
pub(crate) struct Plot {
    path: Option<PathBuf>,
    series: Vec<Series>,
}

struct Series {
    name: &'static str,
    points: Vec<(usize, f64)>,
}

impl Plot {
    /// Refuses a path that cannot be written before any time goes into measuring. What is there
    /// stays until there is a plot to replace it.
    pub(crate) fn check(path: &Path) -> Result<()> {
        let refuse = |cause| Failure::Usage(format!("--plot {path:?}: {cause}"));
        if !path
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("svg"))
        {
            return Err(refuse(io::Error::other("the name must end in .svg")));
        }
        let existed = path.symlink_metadata().is_ok();
        OpenOptions::new()
            .append(true)
            .create(true)
            .open(path)
            .map_err(refuse)?;
        if !existed {
            fs::remove_file(path).map_err(refuse)?;
        }
        Ok(())
    }

    pub(crate) fn new(path: Option<PathBuf>) -> Self {
        Self {
            path,
            series: Vec::new(),
        }
    }

    /// A value of 0, such as the bandwidth of empty messages, has no place on the axis.
    pub(crate) fn add(&mut self, name: &'static str, bytes: usize, value: f64) {
        if !value.is_normal() {
            return;
        }
        match self.series.iter_mut().find(|series| series.name == name) {
            Some(series) => series.points.push((bytes, value)),
            None => self.series.push(Series {
                name,
                points: vec![(bytes, value)],
            }),
        }
    }

    pub(crate) fn save(mut self, title: &str, quantity: &str) -> Result<()> {
        let Some(path) = self.path.take() else {
            return Ok(());
        };
        self.series
            .iter_mut()
            .for_each(|series| series.points.sort_by_key(|point| point.0));
        let mut svg = String::new();
        self.draw(&mut svg, title, quantity)
            .map_err(io::Error::other)
            .and_then(|()| fs::write(&path, svg))
            .map_err(Failure::io(format!("write {path:?}")))
    }

    fn draw(
        &self,
        svg: &mut String,
        title: &str,
        quantity: &str,
    ) -> Result<(), DrawingAreaErrorKind<io::Error>> {
        // Empty messages sit one step to the left of one byte.
        let position = |bytes: usize| {
            if bytes == 0 {
                -1.0
            } else {
                (bytes as f64).log2()
            }
        };
        let label = |at: &f64| match *at {
            at if at.fract() != 0.0 || !(-1.0..64.0).contains(&at) => String::new(),
            -1.0 => text::size(0),
            at => text::size(1 << at as u32),
        };
        let points = || self.series.iter().flat_map(|series| &series.points);
        let (left, right) = extent(points().map(|point| position(point.0)));
        let (low, high) = extent(points().map(|point| point.1));

        let area = SVGBackend::with_string(svg, (800, 500)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 22))
            .margin(20)
            .x_label_area_size(50)
            .y_label_area_size(80)
            .build_cartesian_2d(left - 0.6..right + 0.6, (low / 3.2..high * 3.2).log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 16))
            .x_labels(14)
            .x_label_formatter(&label)
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .x_desc("message size")
            .y_desc(quantity)
            .draw()?;
        for (series, colour) in self.series.iter().zip(COLOURS) {
            let points = series
                .points
                .iter()
                .map(|&(bytes, value)| (position(bytes), value));
            let line = LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2));
            chart.draw_series(line)?.label(series.name).legend(key);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 16))
            .draw()?;
        area.present()
    }
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let spans = values.map(|value| (value, value));
    spans
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        .unwrap_or((1.0, 1.0))
}
