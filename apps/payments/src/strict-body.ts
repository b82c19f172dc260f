import { Body, ValidationPipe } from '@nestjs/common';

/** A validated body with no unknown field: a misspelt one must not move money unnoticed. */
export function StrictBody(): ParameterDecorator {
  return Body(
    new ValidationPipe({ whitelist: true, forbidNonWhitelisted: true, forbidUnknownValues: true }),
  );
}
