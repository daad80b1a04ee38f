package simulate

import (
	"fmt"
	"html"
	"strings"

	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
)

const (
	chartWidth, plotLeft, plotWidth = 920, 24, 872
	headerHeight, footerHeight      = 44, 30
	seriesHeight, barsHeight        = 88, 54
	columnsPerTick                  = 10
)

// The chart has its own background, so that it reads on a dark page too.
const svgHeader = `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="system-ui, sans-serif" font-size="13" role="img">
<title>What each rule let through, and what it refused</title>
<style>text{fill:#1f2328}.note{fill:#59636e}.arrived{fill:#59636e}.passed{fill:#0969da}.refused{fill:#f5b993}line{stroke:#d8dee4}</style>
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
<rect class="passed" x="24" y="17" width="11" height="11"/><text x="41" y="27">got through</text>
<rect class="refused" x="134" y="17" width="11" height="11"/><text x="151" y="27">refused</text>
<text class="note" x="896" y="27" text-anchor="end">A column is %[3]s. The tallest bar is %[4]d.</text>
`

// RenderSVG draws the arrivals, and under them what each rule passed and refused.
func (r *Report) RenderSVG() string {
	t := r.buildTimeline(160)
	columns := len(t.series[0].passed)
	columnWidth, bottom := float64(plotWidth)/float64(max(columns, columnsPerTick)), headerHeight+seriesHeight*len(t.series)

	var svg strings.Builder
	fmt.Fprintf(&svg, svgHeader, chartWidth, bottom+footerHeight, spell.Milliseconds(t.columnMs), t.maxUnits)
	for column := 0; column < columns; column += columnsPerTick {
		fmt.Fprintf(&svg, `<text class="note" x="%.1f" y="%d" font-size="11" text-anchor="middle">%s</text>`+"\n",
			plotLeft+float64(column)*columnWidth, bottom+12, spell.Milliseconds(int64(column)*t.columnMs))
	}
	for i, l := range t.series {
		top := headerHeight + seriesHeight*i
		base, class, summary := top+24+barsHeight, "arrived", fmt.Sprintf("%d in all", r.Units)
		if i > 0 {
			class, summary = "passed", r.Outcomes[i-1].formatSummary()
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" font-weight="600">%s</text>`, plotLeft, top+16, html.EscapeString(l.title))
		fmt.Fprintf(&svg, `<text class="note" x="%d" y="%d" text-anchor="end">%s</text>`+"\n", plotLeft+plotWidth, top+16, summary)
		for column := 0; column < columns; column += columnsPerTick {
			fmt.Fprintf(&svg, `<line x1="%.1f" x2="%.1[1]f" y1="%[2]d" y2="%[3]d"/>`, plotLeft+float64(column)*columnWidth, base-barsHeight, base+3)
		}
		fmt.Fprintf(&svg, `<line x1="%d" x2="%d" y1="%d" y2="%[3]d"/>`+"\n", plotLeft, plotLeft+plotWidth, base)
		var passedPath, refusedPath strings.Builder
		for column := range columns {
			x, y := plotLeft+float64(column)*columnWidth, float64(base)
			addBar := func(path *strings.Builder, units int64) {
				if units > 0 {
					height := max(1, barsHeight*float64(units)/float64(t.maxUnits))
					fmt.Fprintf(path, "M%.1f %.1fv-%.1fh%.1fv%.1fz", x, y, height, columnWidth*0.85, height)
					y -= height
				}
			}
			addBar(&passedPath, l.passed[column])
			addBar(&refusedPath, l.refused[column])
		}
		fmt.Fprintf(&svg, `<path class="%s" d="%s"/><path class="refused" d="%s"/>`+"\n", class, passedPath.String(), refusedPath.String())
	}
	return svg.String() + "</svg>\n"
}

func (o Outcome) formatSummary() string {
	text := fmt.Sprintf("%d passed, %d refused, at most %d in one period", o.Passed, o.Refused, o.MaxBurst)
	if o.MaxDelayMs > 0 {
		text += ", held up to " + spell.Milliseconds(o.MaxDelayMs)
	}
	return text
}
