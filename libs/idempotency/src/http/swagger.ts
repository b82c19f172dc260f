import { MAX_ID_LENGTH } from '../core/identity.js';
import type { IdempotencyErrorCode } from '../idempotency.exception.js';
import { metadata } from '../setup/metadata.js';
import type { Route } from './route.js';
import { REPLAYED_HEADER } from './stored-headers.js';

// The metadata that @ApiHeader() and @ApiResponse() write, so @nestjs/swagger need not be imported.
const PARAMETERS = 'swagger/apiParameters';
const RESPONSES = 'swagger/apiResponse';

interface ApiResponse {
  description?: string;
  headers?: object;
}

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

function problemContent(codes: string[]): object {
  const text = { type: 'string' };
  const properties = {
    type: text,
    title: text,
    status: { type: 'integer' },
    detail: text,
    code: { ...text, enum: codes },
  };
  return { 'application/problem+json': { schema: { type: 'object', properties } } };
}

/** Adds to what the route declares, and overrides none of it. */
export function documentInSwagger(method: object, { options, successStatus }: Route): void {
  const { key: name, required } = options;
  const parameters = metadata<{ name?: string }[]>(PARAMETERS, method) ?? [];
  if (
    typeof name === 'string' &&
    !parameters.some((other) => other.name?.toLowerCase() === name.toLowerCase())
  ) {
    const description =
      'Unique to this operation, such as a UUID. Send the same key on every retry.';
    const schema = { type: 'string', minLength: 1, maxLength: MAX_ID_LENGTH };
    Reflect.defineMetadata(
      PARAMETERS,
      [...parameters, { name, in: 'header', required, description, schema }],
      method,
    );
  }

  const responses = { ...metadata<Record<string, ApiResponse>>(RESPONSES, method) };
  const isSuccess = (status: string): boolean => Number(status) < 400;
  // Swagger supplies the default answer only to a route that declares none.
  if (!Object.keys(responses).some(isSuccess)) responses[successStatus] = { description: '' };
  for (const [status, response] of Object.entries(responses)) {
    if (isSuccess(status))
      responses[status] = {
        ...response,
        headers: { [REPLAYED_HEADER]: REPLAYED, ...response.headers },
      };
  }
  for (const [status, [description, ...codes]] of Object.entries(REFUSALS)) {
    const own = responses[status];
    if (!own) responses[status] = { description, content: problemContent(codes) } as ApiResponse;
    else if (!own.description?.includes(description)) {
      responses[status] = {
        ...own,
        description: [own.description, description].filter(Boolean).join('\n\n'),
      };
    }
  }
  Reflect.defineMetadata(RESPONSES, responses, method);
}
