const EXPLANATIONS = {
  attempts: 'Every try failed',
  retry_after: 'The server asked for a longer wait than maxDelayMs',
  aborted: 'The request was aborted',
  unauthorized: 'A retry was denied access',
  outcome_unknown: 'The server lost track of the request',
};

export type UnsettledReason = keyof typeof EXPLANATIONS;

/** No final answer came, so the operation may have taken effect. Only the same key is safe to resend. */
export class UnsettledError extends Error {
  override readonly name = 'UnsettledError';
  /** The last try's answer, if it got one. Otherwise `cause` says why it did not. */
  readonly response?: Response;

  constructor(
    readonly reason: UnsettledReason,
    readonly key: string,
    readonly attempts: number,
    last: { response?: Response; cause?: unknown },
  ) {
    const status = last.response ? `, last status ${last.response.status}` : '';
    super(
      `${EXPLANATIONS[reason]} (attempts: ${attempts}${status}). The operation may have taken ` +
        `effect: send it again only with the idempotency key ${JSON.stringify(key)}.`,
      { cause: last.cause },
    );
    this.response = last.response;
  }
}
