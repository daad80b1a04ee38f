// Package simulatecmd implements "scriptctl simulate".
package simulatecmd

import (
	"errors"
	"fmt"
	"math/big"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/requestlog"
	"github.com/sluice/sluice/cmd/scriptctl/internal/simulate"
	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
)

// A simulation is the command's flags.
type simulation struct {
	*cli.App
	rules, shapes      []string
	options            requestlog.Options
	svgPath, shareText string
}

// NewCommands is the cli.Group of this package.
func NewCommands(app *cli.App) []*cobra.Command {
	s := &simulation{App: app}
	command := &cobra.Command{
		Use:   "simulate [FILE...]",
		Short: "Replay access logs or generated traffic through rate limits",
		Long: `Replays requests through the real scripts on a simulated clock, on a private server unless one is given.
FILE is an nginx, Apache, ALB, Caddy or Traefik access log, JSON Lines or CSV, and may be gzipped; - is standard input.`,
		Example: `  scriptctl simulate --shape edge --rule 100/min
  scriptctl simulate access.log* --method POST --path /login --rule "sliding log 5/min"
  scriptctl simulate access.log --rule 100/min --suggest 1%`,
		RunE: s.runCommand,
	}
	flags := command.Flags()
	flags.StringArrayVar(&s.rules, "rule", []string{"10/s"}, "a rule to try (repeatable); one without an algorithm tries each")
	flags.StringVar(&s.shareText, "suggest", "", "find each rule's lowest limit that refuses at most this percentage of subjects, such as 1%")
	flags.StringSliceVar(&s.shapes, "shape", simulate.ShapeNames, "without a FILE, the traffic to generate, at the scale of the first rule")
	flags.StringVar(&s.svgPath, "svg", "", "also write a chart to this file")
	flags.StringVar(&s.options.TimeColumn, "time-column", "", "the field that has the time: a name, a dotted JSON path or a CSV position")
	flags.StringVar(&s.options.SubjectColumn, "subject-column", "", "the field that has the subject")
	flags.StringVar(&s.options.CostColumn, "cost-column", "", "the field that has the cost")
	flags.StringVar(&s.options.MethodColumn, "method-column", "", "the field that --method tests")
	flags.StringVar(&s.options.PathColumn, "path-column", "", "the field that --path tests")
	flags.BoolVar(&s.options.NoSubject, "no-subject", false, "put all requests under one shared limit")
	flags.StringSliceVar(&s.options.Methods, "method", nil, "keep only requests with this HTTP method (repeatable)")
	flags.StringArrayVar(&s.options.Paths, "path", nil, "keep only requests for this path or one below it (repeatable)")
	flags.BoolVar(&s.options.SkipInvalid, "skip-invalid", false, "count and skip rows that cannot be read")
	flags.StringVar(&s.options.TimeUnit, "time-unit", "", "s, ms, us or ns for times that count from some start, or d for spreadsheet serial dates")
	flags.StringVar(&s.options.DateOrder, "date-order", "", "dmy or mdy, for dates such as 01/02/2027")
	_ = command.RegisterFlagCompletionFunc("shape", cobra.FixedCompletions(simulate.ShapeNames, cobra.ShellCompDirectiveNoFileComp))
	return []*cobra.Command{command}
}

func (s *simulation) runCommand(cmd *cobra.Command, paths []string) error {
	candidates, err := simulate.ParseCandidates(s.rules)
	if err != nil {
		return err
	}
	var share *big.Rat
	if cmd.Flags().Changed("suggest") {
		if share, err = simulate.ParseShare(s.shareText); err != nil {
			return err
		}
	}
	var traffic *simulate.Traffic
	switch {
	case len(paths) == 0 && (share != nil || !reflect.ValueOf(s.options).IsZero()):
		err = errors.New("--suggest and the flags for fields and filters need a FILE; - is standard input")
	case len(paths) == 0:
		traffic, err = simulate.GenerateTraffic(s.shapes, candidates)
	case cmd.Flags().Changed("shape"):
		err = errors.New("give a file or --shape, not both")
	default:
		traffic, err = s.readTraffic(paths)
	}
	if err != nil {
		return err
	}
	report, err := s.replayCandidates(cmd.Context(), traffic, candidates, share)
	if err == nil {
		err = s.printReport(report)
	}
	if err != nil || s.svgPath == "" {
		return err
	}
	return os.WriteFile(s.svgPath, []byte(report.RenderSVG()), 0o666)
}

func (s *simulation) readTraffic(paths []string) (*simulate.Traffic, error) {
	reader, err := requestlog.NewReader(s.options)
	if err != nil {
		return nil, err
	}
	svgInfo, _ := os.Stat(s.svgPath)
	var seen []os.FileInfo
	for _, path := range paths {
		info, _ := os.Stat(path) // readFile reports the error
		switch {
		case os.SameFile(info, svgInfo):
			return nil, errors.New("--svg names the file to be read")
		case slices.ContainsFunc(seen, func(other os.FileInfo) bool { return os.SameFile(info, other) }):
			return nil, fmt.Errorf("%s is given twice, and its requests would count twice", path)
		}
		seen = append(seen, info)
		if err := s.readFile(reader, path); err != nil {
			return nil, err
		}
	}
	requests, err := reader.GetRequests()
	if err != nil {
		return nil, err
	}
	for _, sentence := range reader.DescribeInput() { // also under --json, so that no choice of field is silent
		fmt.Fprintln(s.Stderr, cli.QuoteUnprintable(sentence))
	}
	return simulate.NewTraffic(requests), nil
}

func (s *simulation) readFile(reader *requestlog.Reader, path string) error {
	if path == "-" {
		return reader.ReadFile("standard input", s.Stdin)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return reader.ReadFile(path, file)
}

func (s *simulation) printReport(report *simulate.Report) error {
	if !s.JSON {
		fmt.Fprintf(s.Stdout, "%d request(s) from %d subject(s) over %s", report.Requests, report.Subjects, spell.Milliseconds(report.UntilMs-report.FromMs))
		if report.Units != int64(report.Requests) {
			fmt.Fprintf(s.Stdout, ". They cost %d units, and all counts are in units", report.Units)
		}
		if s.shareText != "" {
			fmt.Fprintf(s.Stdout, ".\nEach rule has the lowest limit that refuses at most %s of the subjects", s.shareText)
		}
		fmt.Fprintf(s.Stdout, ".\n\n%s\n", report.RenderText())
	}
	rows := [][]any{{"RULE", "PASSED", "REFUSED", "WORST BURST", "MAX DELAY", "SUBJECTS REFUSED"}}
	for _, outcome := range report.Outcomes {
		subjects := "0"
		if outcome.RefusedSubjects > 0 {
			var labels []string
			for _, refusal := range outcome.MostRefused {
				labels = append(labels, fmt.Sprintf("%s (%d)", cli.QuoteUnprintable(refusal.Subject), refusal.Refused))
			}
			if outcome.RefusedSubjects > len(labels) {
				labels = append(labels, "...")
			}
			subjects = fmt.Sprintf("%d: %s", outcome.RefusedSubjects, strings.Join(labels, ", "))
		}
		rows = append(rows, []any{outcome.Rule, outcome.Passed, outcome.Refused, outcome.MaxBurst, spell.Milliseconds(outcome.MaxDelayMs), subjects})
	}
	return s.Print(report, rows...)
}
