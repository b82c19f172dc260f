import type { ExecutionContext } from '@nestjs/common';
import type { GraphQLResolveInfo, SelectionSetNode } from 'graphql';
import { IdempotencyException } from '../core/exception.js';
import type { Identity } from '../core/execute.js';
import { fingerprintOf } from '../core/fingerprint.js';
import { invalidKey, isAbsent, keyText, MAX_ID_LENGTH } from '../core/identity.js';
import { readKeyHeader } from '../http/request/key-header.js';
import { scopeOf } from '../http/request/request-identity.js';
import { hostOf, type HttpRequest, rawRequest } from '../http/request/request.js';
import { comparableArguments } from './comparable-arguments.js';
import { type Call, isInBatch, type Mutation } from './mutation.js';

const KEY_ARGUMENT = 'idempotencyKey';

/** Part of the stored format: the record's key, and what the fingerprint covers. */
export async function identifyCall(
  { options, vary }: Mutation,
  call: Call,
  resolverContext: ExecutionContext,
): Promise<Identity> {
  const context = withRequest(resolverContext, call.request);
  const { [KEY_ARGUMENT]: argument, ...args } = call.args;
  const { key: source } = options;
  const ownKey = argument ?? (typeof source === 'function' ? await source(context) : undefined);
  const header = isAbsent(ownKey) && typeof source === 'string' ? source : undefined;
  const sent = header ? headerKey(call, header) : ownKey;
  if (isAbsent(sent) && !options.required) return { id: undefined, fingerprint: Buffer.alloc(0) };
  if (isAbsent(sent)) {
    const reason = header && `Send the ${KEY_ARGUMENT} argument or the ${header} header.`;
    throw new IdempotencyException('idempotency_key_missing', reason);
  }

  // A header stands for the whole operation, which may call one field under several aliases.
  const { fieldName, path } = call.info;
  const aliases = header ? aliasesOfField(call.info) : [path.key];
  const place = aliases.indexOf(path.key) + 1;
  const key = JSON.stringify([keyText(sent), fieldName, ...(place > 1 ? [String(place)] : [])]);
  if (key.length > MAX_ID_LENGTH) {
    throw invalidKey(`is over ${MAX_ID_LENGTH} characters together with the field's name`);
  }
  const id = { clientId: await scopeOf(options, context), key };
  const compared = options.fingerprint
    ? await options.fingerprint(context)
    : comparableArguments(args, call.info);
  // With the count, an alias that is sent again alone cannot pass for the one that had its place.
  const plain = fingerprintOf('graphql', fieldName, compared, aliases.length);
  // The request that opened a WebSocket is Node's own, which has only the header.
  const host = hostOf(call.request.hostname ?? call.request.headers?.host);
  return { id, ...vary.compare(plain, call.request, { host }) };
}

/** Lets the functions that an app wrote for its routes find the request. */
function withRequest(context: ExecutionContext, request: unknown): ExecutionContext {
  const switchToHttp = (): unknown => ({ ...context.switchToHttp(), getRequest: () => request });
  // A copy, since V8 is slow to make a prototype of each request's own object.
  const copy = Object.create(Object.getPrototypeOf(context) as object) as ExecutionContext;
  return Object.assign(copy, context, { switchToHttp });
}

function headerKey(call: Call, name: string): string | undefined {
  // The GET that opened a WebSocket has one set of headers for every operation on it.
  if (call.request.method !== 'POST') return undefined;
  const key = readKeyHeader(rawRequest(call.request as HttpRequest).rawHeaders ?? [], name);
  // Clients batch by timing, so neither a batch nor a place in it is the same on a retry.
  if (key === undefined || !(isInBatch(call) || call.info.path.prev)) return key;
  throw invalidKey(`of a batched or nested mutation must be its ${KEY_ARGUMENT} argument`);
}

/** Sorted, and with skipped ones counted, so that neither order nor `@skip` moves an alias. */
function aliasesOfField({
  operation,
  fragments,
  fieldName,
}: GraphQLResolveInfo): (string | number)[] {
  const aliases = new Set<string>();
  // A Set visits what is added during the loop, and each fragment once.
  const sets = new Set<SelectionSetNode>([operation.selectionSet]);
  for (const { selections } of sets) {
    for (const node of selections) {
      if (!('name' in node)) sets.add(node.selectionSet);
      else if (String(node.kind) !== 'Field') sets.add(fragments[node.name.value].selectionSet);
      else if (node.name.value === fieldName)
        aliases.add(('alias' in node && node.alias?.value) || fieldName);
    }
  }
  return [...aliases].sort();
}
