import { type CheckedRequest, isJson, type Reply } from './loopback.js';

interface GraphQLAnswer {
  errors?: { extensions?: { status?: number; originalError?: { statusCode?: number } } }[];
}

export function isMutation({ body }: CheckedRequest): boolean {
  return isJson(body) && 'query' in body && /^\s*mutation\s*\w*\s*[({@]/m.test(String(body.query));
}

/** GraphQL answers 200 whatever happened, so the first error's status stands in. It marks no replay. */
export function asMutationReply({ status, body }: Reply): Reply {
  if (status !== 200) return { status, body };
  const [error] = (JSON.parse(body.toString()) as GraphQLAnswer).errors ?? [];
  const { status: own, originalError } = error?.extensions ?? {};
  return { status: error ? (own ?? originalError?.statusCode ?? 500) : status, body };
}
