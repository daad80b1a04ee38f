package main

func Example() {
	main()
	// Output:
	// Ada reads 100, and is paused.
	// Her lease expires. Bo gets the lock, and writes 150.
	// Ada resumes and writes 90: the fencing token is stale.
	// The balance is 150.
}
