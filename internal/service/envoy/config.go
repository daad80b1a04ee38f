package envoy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/ratelimit"
)

// Config is a validated set of domains. It is immutable, except for its counters.
type Config struct {
	// Warnings describes the settings that are valid but have no effect.
	Warnings []string

	domains  map[string]*domain
	counters map[counterLabels]*hitCounters
}

// DomainCount returns the number of domains.
func (c *Config) DomainCount() int { return len(c.domains) }

type domain struct {
	root     node
	position string // of its first definition
	// limiter has the domain's name. Each limit derives from it with WithRule.
	limiter          *ratelimit.Limiter
	overrideCounters *hitCounters
}

// compiler accumulates the errors of all sources, so that one run reports them all.
type compiler struct {
	server   *Server
	config   *Config
	previous *Config
	errs     []error

	source *Source
	domain *domain
}

// Compile validates sources. It performs no I/O, and does not change the server: see SetConfig.
func (s *Server) Compile(sources []*Source) (*Config, error) {
	c := compiler{
		server: s, previous: s.config.Load(),
		config: &Config{domains: map[string]*domain{}, counters: map[counterLabels]*hitCounters{}},
	}
	for _, c.source = range sources {
		c.addDomain()
	}
	if err := errors.Join(c.errs...); err != nil {
		return nil, err
	}
	return c.config, nil
}

func (c *compiler) formatMessage(line int, format string, args ...any) string {
	return yamlfile.FormatPosition(c.source.origin, line) + ": " + fmt.Sprintf(format, args...)
}

func (c *compiler) addError(line int, format string, args ...any) {
	c.errs = append(c.errs, errors.New(c.formatMessage(line, format, args...)))
}

func (c *compiler) addWarning(line int, format string, args ...any) {
	c.config.Warnings = append(c.config.Warnings, c.formatMessage(line, format, args...))
}

func (c *compiler) addDomain() {
	name, line := c.source.Domain.Value, c.source.Domain.Line
	if err := keyname.ValidatePart("domain", name); err != nil {
		c.addError(line, "%v", err)
		return
	}
	if c.domain = c.config.domains[name]; c.domain == nil {
		limiter, err := ratelimit.New(c.server.client, name, ratelimit.Unlimited())
		if err != nil {
			c.addError(line, "%v", err)
			return
		}
		c.domain = &domain{
			position: yamlfile.FormatPosition(c.source.origin, line), limiter: limiter,
			overrideCounters: c.getCounters("(override)"),
		}
		c.config.domains[name] = c.domain
	} else if !c.server.options.MergeDomains {
		c.addError(line, "domain %q is already defined at %s: set MERGE_DOMAIN_CONFIG=true to merge them", name, c.domain.position)
		return
	}
	c.addDescriptors(&c.domain.root, nil, c.source.Descriptors)
}

// addDescriptors adds sources as children of parent. ancestors is the path from the root to parent.
func (c *compiler) addDescriptors(parent *node, ancestors []*descriptorSource, sources []yamlfile.Located[descriptorSource]) {
	for _, located := range sources {
		source, line := &located.Value, located.Line
		path := append(slices.Clip(ancestors), source)
		child := &node{}
		switch {
		case source.Key == "":
			c.addError(line, "a descriptor needs a key")
			continue
		case !parent.addChild(entry{source.Key, source.Value}, child):
			c.addError(line, "descriptor %q is defined twice", formatPath(path))
		case source.ShareThreshold && !strings.HasSuffix(source.Value, "*"):
			c.addError(line, "share_threshold needs a value that ends with *, not %q", source.Value)
		}
		if strings.Contains(strings.TrimSuffix(source.Value, "*"), "*") {
			c.addWarning(line, "value %q: * is a wildcard only at the end, and matches itself elsewhere", source.Value)
		}
		if source.Metadata != nil {
			c.addWarning(line, "metadata is ignored: responses have no dynamic metadata")
		}
		if source.RateLimit.Value != nil {
			child.limit = c.compileLimit(path)
		}
		c.addDescriptors(child, path, source.Descriptors)
	}
}

// compileLimit validates the rate_limit of the last descriptor in path.
func (c *compiler) compileLimit(path []*descriptorSource) *limit {
	descriptor := path[len(path)-1]
	source, line := descriptor.RateLimit.Value, descriptor.RateLimit.Line
	rule, description, ok := c.compileRule(source, line)
	if !ok {
		return nil
	}
	compiled := &limit{
		limiter: c.domain.limiter.WithRule(rule), description: description, name: source.Name,
		isAligned: source.Rule.Value == "", isShadow: descriptor.ShadowMode, isQuota: descriptor.QuotaMode || c.server.options.QuotaMode,
		counters: c.getCounters(formatPath(path)),
	}
	for _, replaced := range source.Replaces {
		if replaced.Name == "" || replaced.Name == source.Name {
			c.addError(line, "replaces needs the name of another limit, not %q", replaced.Name)
		}
		compiled.replaces = append(compiled.replaces, replaced.Name)
	}
	for _, ancestor := range path {
		isDetailed := descriptor.DetailedMetric || ancestor.ValueToMetric
		compiled.levels = append(compiled.levels, level{ancestor.Value, ancestor.ShareThreshold, isDetailed})
		compiled.isDetailed = compiled.isDetailed || isDetailed
	}
	return compiled
}

// compileRule returns the rule that source states, and its description for responses, which is nil if it is unlimited.
func (c *compiler) compileRule(source *rateLimitSource, line int) (rule ratelimit.Rule, description *limitDescription, ok bool) {
	unit, hasUnit := parseUnit(source.Unit.Value)
	var err error
	switch {
	case source.Rule.Value != "" && (source.Unlimited || source.Unit.Value != "" || source.RequestsPerUnit != 0):
		err = errors.New("rule cannot be combined with unit, requests_per_unit or unlimited")
	case source.Rule.Value != "":
		line = source.Rule.Line
		rule, description, err = parseRule(source.Rule.Value)
	case source.Unlimited && hasUnit:
		err = errors.New("unlimited cannot be combined with unit")
	case source.Unlimited:
		rule = ratelimit.Unlimited()
	case !hasUnit:
		line = max(line, source.Unit.Line)
		err = fmt.Errorf("unit must be second, minute, hour, day, week, month or year, not %q", source.Unit.Value)
	default:
		description = &limitDescription{RequestsPerUnit: source.RequestsPerUnit, Unit: unit}
		rule, err = c.server.buildAlignedRule(description)
	}
	if err != nil {
		c.addError(line, "%v", err)
	} else if description != nil {
		description.Name = source.Name
	}
	return rule, description, err == nil
}

// getCounters returns the counters of a limit in the current domain. They continue across reloads.
func (c *compiler) getCounters(path string) *hitCounters {
	labels := counterLabels{c.source.Domain.Value, path}
	counters := c.config.counters[labels]
	if counters == nil && c.previous != nil {
		counters = c.previous.counters[labels]
	}
	if counters == nil {
		counters = &hitCounters{}
	}
	c.config.counters[labels] = counters
	return counters
}

// formatPath returns "key=value,key", which identifies a descriptor within its domain.
func formatPath(path []*descriptorSource) string {
	var text []byte
	for _, descriptor := range path {
		text = appendEntry(text, descriptor.Key, descriptor.Value)
	}
	return string(text)
}
