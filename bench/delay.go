package main

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"
)

// delayedDialer makes connections on which what is written leaves later, as on a longer wire: the writer
// itself is not held up.
func delayedDialer(delay time.Duration) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		c := &delayedConn{Conn: conn, delay: delay, wire: make(chan packet, 1024), closed: make(chan struct{})}
		go c.deliver()
		return c, nil
	}
}

type packet struct {
	bytes []byte
	due   time.Time
}

type delayedConn struct {
	net.Conn
	delay   time.Duration
	wire    chan packet
	closed  chan struct{}
	closing sync.Once
}

func (c *delayedConn) Write(p []byte) (int, error) {
	select {
	case c.wire <- packet{bytes.Clone(p), time.Now().Add(c.delay)}:
		return len(p), nil
	case <-c.closed:
		return 0, net.ErrClosed
	}
}

func (c *delayedConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

func (c *delayedConn) deliver() {
	for {
		select {
		case p := <-c.wire:
			time.Sleep(time.Until(p.due))
			if _, err := c.Conn.Write(p.bytes); err != nil {
				_ = c.Close()
			}
		case <-c.closed:
			return
		}
	}
}
