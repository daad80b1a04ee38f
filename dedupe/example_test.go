package dedupe_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/sluicetest"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func ExampleGuard_Do() {
	server := must(sluicetest.Start())
	defer server.Close()

	invoices := must(dedupe.New(server.Client, "invoices"))
	for range 2 { // the queue delivers a message twice
		result := must(invoices.Do(context.Background(), "message-17", nil, func(context.Context) ([]byte, error) {
			fmt.Println("sending the invoice")
			return []byte("INV-1"), nil
		}))
		fmt.Println(string(result.Value), result.Duplicate)
	}
	// Output:
	// sending the invoice
	// INV-1 false
	// INV-1 true
}

func ExampleGuard_Once() {
	server := must(sluicetest.Start())
	defer server.Close()

	report := must(dedupe.New(server.Client, "report"))
	for _, host := range []string{"web-1", "web-2"} {
		must(report.Once(context.Background(), 365*24*time.Hour, func(context.Context, time.Time) error {
			fmt.Println(host, "writes the report")
			return nil
		}))
	}
	// Output: web-1 writes the report
}

func ExampleIdempotency() {
	server := must(sluicetest.Start())
	defer server.Close()

	account := func(*http.Request) string { return "ada" } // from your authentication
	idempotent := must(dedupe.Idempotency(server.Client, "payments", account))
	payments := 0
	handler := idempotent(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		payments++
		fmt.Fprintln(w, "payment", payments)
	}))

	for _, body := range []string{"amount=5", "amount=5", "amount=9"} {
		w, r := httptest.NewRecorder(), httptest.NewRequest("POST", "/payments", strings.NewReader(body))
		r.Header.Set("Idempotency-Key", "8e03978e")
		handler.ServeHTTP(w, r)
		fmt.Print(w.Code, " ", w.Body)
	}
	// Output:
	// 200 payment 1
	// 200 payment 1
	// 422 {"title":"Unprocessable Entity","status":422,"detail":"This Idempotency-Key was used for another method, URL or body."}
}

func ExampleDoubleClick() {
	server := must(sluicetest.Start())
	defer server.Close()

	account := func(*http.Request) string { return "ada" } // from your session
	once := must(dedupe.DoubleClick(server.Client, "forms", account, dedupe.Remember(time.Minute)))
	handler := once(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) }))

	for _, body := range []string{"goal=1", "goal=1", "goal=4"} {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest("POST", "/records", strings.NewReader(body)))
		fmt.Println(body, w.Code)
	}
	// Output:
	// goal=1 201
	// goal=1 409
	// goal=4 201
}
