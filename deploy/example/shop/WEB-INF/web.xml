<web-app xmlns="https://jakarta.ee/xml/ns/jakartaee" version="6.0">
  <session-config>
    <session-timeout>60</session-timeout>
  </session-config>
</web-app>
