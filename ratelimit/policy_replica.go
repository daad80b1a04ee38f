package ratelimit

import (
	"sync"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/policystore"
)

// A policyReplica is the in-process copy of one stored policy. Limiters of one client and name share it.
type policyReplica struct {
	client   *core.Client
	name     string
	store    policystore.Store
	follower *policystore.Follower

	mu        sync.RWMutex
	index     *policyIndex
	listeners []func(subject string)
}

type replicaRegistry struct {
	mu       sync.Mutex
	replicas map[string]*policyReplica
}

func getReplicaRegistry(client *core.Client) *replicaRegistry {
	return core.GetShared(client, func() *replicaRegistry { return &replicaRegistry{replicas: map[string]*policyReplica{}} })
}

func (r *replicaRegistry) find(name string) *policyReplica {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.replicas[name]
}

// startReplica returns the client's replica of the policy name, and starts it on first use.
func startReplica(client *core.Client, name string) *policyReplica {
	registry := getReplicaRegistry(client)
	registry.mu.Lock()
	defer registry.mu.Unlock()
	replica := registry.replicas[name]
	if replica == nil {
		replica = &policyReplica{client: client, name: name, store: policystore.New(client, name), index: newPolicyIndex(nil)}
		replica.follower = replica.store.NewFollower(replica.applyEntries)
		replica.follower.Start()
		registry.replicas[name] = replica
	}
	return replica
}

func (r *policyReplica) applyEntries(entries []policystore.Entry, isSnapshot bool) {
	var err error
	if isSnapshot {
		// Decisions go on with the old index while the new one is built.
		index := newPolicyIndex(r.follower.GetServerTimeMs)
		err = index.applyEntries(entries)
		r.mu.Lock()
		r.index = index
	} else {
		r.mu.Lock()
		err = r.index.applyEntries(entries)
	}
	listeners := r.listeners
	r.mu.Unlock()
	if err != nil {
		r.client.GetLogger().Error("sluice: ignoring a stored rule that this process cannot parse", "limiter", r.name, "error", err)
	}
	for _, listener := range listeners {
		notifyListener(listener, entries, isSnapshot)
	}
}

func notifyListener(listener func(subject string), entries []policystore.Entry, isSnapshot bool) {
	if isSnapshot {
		listener("")
		return
	}
	for _, entry := range entries {
		if _, isRange := parseRange(entry.Subject.Name); entry.Kind == policystore.KindPlan || isRange && entry.Kind == policystore.KindOverride {
			listener("")
		} else if entry.Kind != policystore.KindDefault {
			listener(entry.Subject.Name)
		}
	}
}

// findRule returns nil if the policy has no rule for the subject.
func (r *policyReplica) findRule(group, subject string) *indexEntry {
	r.mu.RLock()
	defer r.mu.RUnlock()
	entry, _ := r.index.findRule(group, subject)
	return entry
}

// findGrant returns the subject's grant, if it had units at the last poll.
func (r *policyReplica) findGrant(group, subject string) (key policystore.Subject, found bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	entry, key := r.index.findEntry(r.index.grants, group, subject)
	return key, entry != nil
}
