import { MAX_ID_LENGTH } from '../core/identity.js';
import { type IdempotencyErrorCode, IdempotencyException } from '../core/exception.js';
import type { Handler } from '../transport/handler.js';
import { declarerOf, metadata } from '../transport/metadata.js';
import type { Route } from './route.js';
import { REPLAYED_HEADER } from './response/stored-headers.js';

// The metadata that @ApiHeader() and @ApiResponse() write, so @nestjs/swagger need not be imported.
const PARAMETERS = 'swagger/apiParameters';
const CLASS_HEADERS = 'swagger/apiHeaders';
const RESPONSES = 'swagger/apiResponse';

interface ApiParameter {
  name?: string;
  in?: string;
}

interface ApiResponse {
  description?: string;
  headers?: object;
  [member: string]: unknown;
}

type ApiResponses = Record<string, ApiResponse>;

/** What the CLI plugin has inferred about a method, in a build with SWC. */
interface Inferred {
  type?: unknown;
  responses?: { status: number; description: string }[];
}

/** What each method's own decorators wrote, for a second app that uses it with other options. */
const declarations = new WeakMap<object, { parameters: ApiParameter[]; responses: ApiResponses }>();

const REFUSALS: Record<number, [description: string, ...codes: IdempotencyErrorCode[]]> = {
  400: [
    'The idempotency key is missing or invalid.',
    'idempotency_key_missing',
    'idempotency_key_invalid',
  ],
  409: [
    'A request with this key is still running, or its outcome is unknown.',
    'idempotency_key_in_flight',
    'idempotency_outcome_unknown',
  ],
  422: ['This key was used for a different request.', 'idempotency_key_reused'],
};

const REPLAYED = {
  description: 'Present when this is the stored answer to an earlier request with the same key.',
  schema: { type: 'string', enum: ['true'] },
};

const RETRY_AFTER = {
  description: 'Seconds until the same key is worth another try. Absent if no retry can help.',
  schema: { type: 'integer' },
};

function problemContent(codes: IdempotencyErrorCode[]): object {
  const text = { type: 'string' };
  const properties = {
    type: text,
    title: text,
    status: { type: 'integer' },
    detail: text,
    code: { ...text, enum: codes },
  };
  const example = new IdempotencyException(codes[0]).getResponse();
  return { 'application/problem+json': { schema: { type: 'object', properties }, example } };
}

/** Adds to what the route declares, and overrides none of it. */
export function documentInSwagger(handler: Handler, route: Route): void {
  const { controller, method } = handler;
  const declared = declarations.get(method) ?? {
    parameters: metadata<ApiParameter[]>(PARAMETERS, method) ?? [],
    responses: metadata<ApiResponses>(RESPONSES, method) ?? {},
  };
  declarations.set(method, declared);

  const known = [...declared.parameters, ...(metadata<[]>(CLASS_HEADERS, controller) ?? [])];
  Reflect.defineMetadata(PARAMETERS, [...declared.parameters, ...keyHeader(route, known)], method);

  // SwaggerModule.loadPluginMetadata() is called after this, so the answers are worked out when read.
  const responses = lazily(() => withIdempotency(ownResponses(handler, route, declared.responses)));
  Reflect.defineMetadata(RESPONSES, responses, method);
}

function keyHeader({ options: { key: name, required } }: Route, known: ApiParameter[]): object[] {
  if (typeof name !== 'string') return [];
  const isSame = (other: ApiParameter): boolean =>
    other.in === 'header' && other.name?.toLowerCase() === name.toLowerCase();
  if (known.some(isSame)) return [];
  const description = 'Unique to this operation, such as a UUID. Send the same key on every retry.';
  const schema = { type: 'string', minLength: 1, maxLength: MAX_ID_LENGTH };
  return [{ name, in: 'header', required, description, schema }];
}

function isSuccess(status: string): boolean {
  return !/^[45]/.test(status);
}

/** What Swagger would show by itself. It stops inferring for a route that has any metadata. */
function ownResponses(handler: Handler, route: Route, declared: ApiResponses): ApiResponses {
  const ofClass = metadata<ApiResponses>(RESPONSES, handler.controller) ?? {};
  if (Object.keys(declared).some(isSuccess)) return { ...ofClass, ...declared };

  const { type, responses = [] } = inferredFor(handler);
  const isArray = Array.isArray(type);
  const body = type ? { type: isArray ? (type[0] as unknown) : type, isArray } : {};
  return {
    ...ofClass,
    [route.successStatus]: { description: '', ...body, ...ofClass[route.successStatus] },
    ...Object.fromEntries(responses.map(({ status, description }) => [status, { description }])),
    ...declared,
  };
}

function inferredFor({ controller, name }: Handler): Inferred {
  const owner = declarerOf(controller, name);
  const annotated = owner.constructor as { _OPENAPI_METADATA_FACTORY?(): Record<string, Inferred> };
  return annotated._OPENAPI_METADATA_FACTORY?.()[name] ?? {};
}

function withIdempotency(own: ApiResponses): ApiResponses {
  const responses = { ...own };
  for (const status of Object.keys(own).filter(isSuccess)) {
    const headers = { [REPLAYED_HEADER]: REPLAYED, ...own[status].headers };
    responses[status] = { ...own[status], headers };
  }
  for (const [status, [meaning, ...codes]] of Object.entries(REFUSALS)) {
    const description = [own[status]?.description, meaning].filter(Boolean).join('\n\n');
    responses[status] = {
      ...(own[status] ?? { content: problemContent(codes) }),
      description,
    };
  }
  responses[409].headers = { 'Retry-After': RETRY_AFTER, ...responses[409].headers };
  return responses;
}

function lazily(current: () => ApiResponses): ApiResponses {
  return new Proxy<ApiResponses>(
    {},
    {
      ownKeys: () => Reflect.ownKeys(current()),
      get: (_, status): unknown => Reflect.get(current(), status),
      getOwnPropertyDescriptor: (_, status) => Reflect.getOwnPropertyDescriptor(current(), status),
    },
  );
}
