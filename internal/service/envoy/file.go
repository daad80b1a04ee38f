package envoy

import (
	"github.com/sluice/sluice/internal/yamlfile"
)

// Source is the descriptor tree of one domain as a file or an xDS resource states it, before validation.
type Source struct {
	// origin is the name of the file or resource, for errors.
	origin      string
	Domain      yamlfile.Located[string]
	Descriptors []yamlfile.Located[descriptorSource]
}

type descriptorSource struct {
	Key            string
	Value          string
	RateLimit      yamlfile.Located[*rateLimitSource] `yaml:"rate_limit"`
	Descriptors    []yamlfile.Located[descriptorSource]
	ShadowMode     bool `yaml:"shadow_mode"`
	QuotaMode      bool `yaml:"quota_mode"`
	ShareThreshold bool `yaml:"share_threshold"`
	DetailedMetric bool `yaml:"detailed_metric"`
	ValueToMetric  bool `yaml:"value_to_metric"`
	// Metadata has an effect only with RESPONSE_DYNAMIC_METADATA, which the service refuses.
	Metadata map[string]any
}

type rateLimitSource struct {
	RequestsPerUnit uint32 `yaml:"requests_per_unit"`
	Unit            yamlfile.Located[string]
	Unlimited       bool
	Rule            yamlfile.Located[string]
	Name            string
	Replaces        []replacedLimit
}

type replacedLimit struct{ Name string }

// DecodeFile reads a file in envoyproxy/ratelimit's format.
func DecodeFile(file *yamlfile.File) (*Source, error) {
	source := &Source{origin: file.Name}
	return source, file.Decode(source)
}
