import { post, type Answer, type Call } from './api-client.js';

/** A payment whose key is also its reference, so that its rows can be counted. */
export function payment(key: string, changes: object = {}): Call {
  const body = { amount: 1999, currency: 'USD', card: 'tok_approved', reference: key, ...changes };
  return { path: '/payments', key, body };
}

export async function fiveTries(origin: string, call: Call): Promise<Answer[]> {
  const answers: Answer[] = [];
  while (answers.length < 5) answers.push(await post(origin, call));
  return answers;
}
