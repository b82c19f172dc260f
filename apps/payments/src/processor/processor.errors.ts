import { ApiError } from '../api-error.js';

/** The money may or may not have moved. Only a retry with the same key can tell. */
export class ProcessorUnavailableError extends ApiError {
  constructor() {
    super(
      502,
      'processor_unavailable',
      'The card processor did not answer. Send the same request with the same Idempotency-Key.',
    );
  }
}

/** An earlier try reached the processor, was never recorded here, and asked for something else. */
export class ProcessorKeyReusedError extends ApiError {
  constructor() {
    super(
      422,
      'idempotency_key_reused',
      'This Idempotency-Key already reached the card processor with another request. ' +
        'Send that request again to finish it, and use a new key for this one.',
    );
  }
}

/** The processor has paid out a refund that a crash kept out of our books. */
export class RefundUnfinishedError extends ApiError {
  constructor() {
    super(
      409,
      'refund_unfinished',
      'With an unfinished earlier refund, this one would exceed the payment. ' +
        'Send the earlier one again with its own Idempotency-Key.',
    );
  }
}
